"""Finds this process's place in a job from its arguments, our launcher, Open MPI or Slurm."""

import contextlib
import dataclasses
import json
import operator
import os
import re
import secrets
import stat
import tempfile
import time
import zlib
from collections.abc import Iterator
from pathlib import Path

from gradreduce.cluster import _network, _variables


@dataclasses.dataclass(frozen=True)
class Place:
    """A process's place in its job, and the kind of launcher that gave it."""

    rank: int
    size: int
    local_rank: int | None = None
    launcher: str | None = None


# Size, rank and local rank. Innermost first: each launcher may be started by those after it.
# Slurm's are those of a step, because a batch script also sees SLURM_NTASKS, yet runs once.
_LAUNCHER_VARIABLES = {
    "gradreduce": (_variables.SIZE, _variables.RANK, _variables.LOCAL_RANK),
    "mpirun": ("OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_LOCAL_RANK"),
    "srun": ("SLURM_STEP_NUM_TASKS", "SLURM_PROCID", "SLURM_LOCALID"),
}


def find_place(address: str | None, size: int | None, rank: int | None) -> Place:
    """Completes the arguments of `init` from the environment."""
    if size == 1 and rank is None:
        rank = 0
    launcher = local_rank = None
    for name, variables in _LAUNCHER_VARIABLES.items():
        found_size, found_rank, found_local_rank = map(_variables.integer, variables)
        if name == "srun" and found_size is None and "SLURM_STEP_NODELIST" in os.environ:
            found_size = _variables.integer("SLURM_NTASKS")
        if found_size is not None:
            size = found_size if size is None else size
            rank = found_rank if rank is None else rank
            if (size, rank) == (found_size, found_rank):
                launcher, local_rank = name, found_local_rank
            break
    if rank is None and size is None and address is None:
        return Place(rank=0, size=1)
    if size is None or rank is None:
        missing = "num_processes" if size is None else "process_id"
        raise ValueError(
            f"gr.init() needs {missing} too. Pass coordinator_address, num_processes and "
            "process_id, or pass none and start the script with `gradreduce run`, mpirun or srun."
        )
    try:
        size, rank = operator.index(size), operator.index(rank)
    except TypeError:
        raise TypeError(
            f"num_processes and process_id must be integers, not {size!r} and {rank!r}."
        ) from None
    if not 0 <= rank < size:
        raise ValueError(f"process_id must be at least 0 and below {size=}, not {rank}.")
    return Place(rank, size, local_rank, launcher)


@contextlib.contextmanager
def meeting_point(
    place: Place, address: str | None, timeout: float
) -> Iterator[tuple[str, str | None]]:
    """Yields rank 0's address, and the job's secret if one was made. Join within the block."""
    address = address or os.environ.get(_variables.COORDINATOR)
    if address:
        yield address, None
    elif place.launcher == "srun":
        yield _slurm_address(), None
    elif place.launcher != "mpirun":
        raise _no_address()
    elif _variables.integer("OMPI_COMM_WORLD_LOCAL_SIZE") != place.size:
        yield _open_mpi_address(), None
    elif place.rank == 0:
        yield from _publish(_open_mpi_file())
    else:
        yield _await_publication(_open_mpi_file(), timeout)


def _no_address() -> ValueError:
    return ValueError(
        "gr.init() cannot tell where rank 0 runs. Pass coordinator_address='host:port', or set "
        f"{_variables.COORDINATOR}=host:port for every rank (with mpirun, by -x)."
    )


def _port_for(job_name: str) -> int:
    """A port that all ranks can work out, above those that Linux hands out by itself."""
    return 61000 + zlib.crc32(job_name.encode()) % (65536 - 61000)


def first_slurm_host(node_list: str) -> str:
    """The first host of a list such as "rack[1-2]-n[07,09],login"."""
    return re.sub(r"\[(\w+)[^\]]*\]", r"\1", node_list).split(",")[0]


def _slurm_address() -> str:
    nodes = os.environ.get("SLURM_STEP_NODELIST")
    if not nodes:
        raise _no_address()
    one_machine = _variables.integer("SLURM_STEP_NUM_NODES") == 1
    step = f"{os.environ.get('SLURM_JOB_ID')}.{os.environ.get('SLURM_STEP_ID')}"
    host = _network.LOOPBACK if one_machine else first_slurm_host(nodes)
    return _network.join_address(host, _port_for(step))


def _open_mpi_address() -> str:
    """Open MPI 4 tells where mpirun runs, which is where it puts rank 0 unless told otherwise."""
    uri = os.environ.get("OMPI_MCA_orte_hnp_uri", "")  # noqa: SIM112
    found = re.search(r"tcp://([^,:]+)|tcp6://\[([^,\]]+)", uri)
    if found is None:
        raise _no_address()
    return _network.join_address(found[1] or found[2], _port_for(uri))


def _open_mpi_file() -> Path:
    """A file in the directory that mpirun makes for one job and removes after it."""
    directory, job = os.environ.get("PMIX_SERVER_TMPDIR"), os.environ.get("PMIX_NAMESPACE")
    if not directory or not job:
        raise _no_address()
    return Path(directory, f"gradreduce-{job}.json")


def _publish(path: Path) -> Iterator[tuple[str, str]]:
    with _network.reserved_loopback_address() as address:
        secret = secrets.token_hex(32)
        descriptor, draft = tempfile.mkstemp(dir=path.parent)  # Only its owner can read it.
        with open(descriptor, "w") as file:
            json.dump([address, secret], file)
        os.replace(draft, path)
        try:
            yield address, secret
        finally:
            path.unlink(missing_ok=True)


def _await_publication(path: Path, timeout: float) -> tuple[str, str]:
    deadline = time.monotonic() + timeout
    while not path.exists():
        if time.monotonic() > deadline:
            raise TimeoutError(f"rank 0 did not call gr.init() within {timeout:g} s.")
        time.sleep(0.02)
    with open(os.open(path, os.O_RDONLY | os.O_NOFOLLOW)) as file:
        status = os.fstat(file.fileno())
        if status.st_uid != os.getuid() or status.st_mode & (stat.S_IRWXG | stat.S_IRWXO):
            raise PermissionError(
                f"{path} is not private to this user, so the secret in it cannot be trusted. "
                f"Set {_variables.COORDINATOR} and {_variables.SECRET} yourself."
            )
        address, secret = json.load(file)
    return address, secret
