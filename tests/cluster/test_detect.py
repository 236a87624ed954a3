"""Reading a job's description from the environment. Nothing here opens a connection."""

import stat

import pytest

from gradreduce.cluster._detect import Place, find_place, first_slurm_host, meeting_point
from gradreduce.cluster._devices import gpu_share
from gradreduce.cluster._network import split_address

OURS = {"GRADREDUCE_SIZE": 8, "GRADREDUCE_RANK": 5, "GRADREDUCE_LOCAL_RANK": 1}
MPIRUN = {"OMPI_COMM_WORLD_SIZE": 4, "OMPI_COMM_WORLD_RANK": 3, "OMPI_COMM_WORLD_LOCAL_RANK": 1}
SBATCH = {"SLURM_JOB_ID": 77, "SLURM_NTASKS": 6, "SLURM_PROCID": 0, "SLURM_LOCALID": 0}
SRUN = {
    **SBATCH,
    "SLURM_PROCID": 2,
    "SLURM_STEP_ID": 0,
    "SLURM_STEP_NUM_TASKS": 3,
    "SLURM_STEP_NUM_NODES": 3,
    "SLURM_STEP_NODELIST": "gpu[08-10]",
}


@pytest.fixture
def export(monkeypatch):
    def export(variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, str(value))

    return export


def address_of(place):
    with meeting_point(place, None, timeout=0.1) as (address, _):
        return split_address(address)


@pytest.mark.parametrize(
    ("variables", "place"),
    [
        ({}, Place(0, 1)),
        (SBATCH, Place(0, 1)),
        (SRUN, Place(2, 3, 0, "srun")),
        (SRUN | MPIRUN, Place(3, 4, 1, "mpirun")),
        (SRUN | MPIRUN | OURS, Place(5, 8, 1, "gradreduce")),
    ],
)
def test_the_innermost_launcher_describes_the_job(export, variables, place):
    export(variables)
    assert find_place(None, None, None) == place


def test_arguments_come_before_the_environment(export):
    export(MPIRUN)
    assert find_place(None, 2, 1) == Place(1, 2)
    assert find_place(None, 1, None) == Place(0, 1)
    assert find_place("node0:1", None, None) == Place(3, 4, 1, "mpirun")


def test_a_bad_variable_is_named(export):
    export(OURS | {"GRADREDUCE_RANK": "first"})
    with pytest.raises(ValueError, match="GRADREDUCE_RANK must be an integer, not 'first'"):
        find_place(None, None, None)


@pytest.mark.parametrize(
    ("nodes", "first"),
    [("a", "a"), ("a,b", "a"), ("n[007,009-012],b", "n007"), ("r[1-2]-n[3,5].x,b[1]", "r1-n3.x")],
)
def test_slurm_host_lists(nodes, first):
    assert first_slurm_host(nodes) == first


def test_each_slurm_step_has_its_own_port_and_one_machine_stays_on_loopback(export):
    export(SRUN)
    place = find_place(None, None, None)
    host, port = address_of(place)
    assert host == "gpu08"
    export({"SLURM_STEP_ID": 1, "SLURM_STEP_NUM_NODES": 1})
    assert address_of(place)[0] == "127.0.0.1" and address_of(place)[1] != port


def test_mpirun_on_several_machines(export):
    export(MPIRUN | {"OMPI_COMM_WORLD_LOCAL_SIZE": 2})
    place = find_place(None, None, None)
    with pytest.raises(ValueError, match="GRADREDUCE_COORDINATOR=host:port"):
        address_of(place)
    export({"OMPI_MCA_orte_hnp_uri": "12.0;tcp://198.51.100.7,203.0.113.1:345"})
    assert address_of(place)[0] == "198.51.100.7"
    export({"GRADREDUCE_COORDINATOR": "[2001:db8::1]:99"})
    assert address_of(place) == ("2001:db8::1", 99)


def test_mpirun_on_one_machine_shares_a_secret_through_a_private_file(export, tmp_path):
    export({"OMPI_COMM_WORLD_LOCAL_SIZE": 2, "PMIX_SERVER_TMPDIR": tmp_path, "PMIX_NAMESPACE": 1})
    first, second = (Place(rank, 2, rank, "mpirun") for rank in range(2))
    with meeting_point(first, None, 1) as published:
        (file,) = tmp_path.iterdir()
        assert stat.S_IMODE(file.stat().st_mode) == 0o600
        with meeting_point(second, None, 1) as read:
            assert read == published and read[0].startswith("127.0.0.1:") and len(read[1]) == 64
        file.chmod(0o644)
        with pytest.raises(PermissionError, match="not private"):
            address_of(second)
    with pytest.raises(TimeoutError, match="rank 0 did not call"):
        address_of(second)


@pytest.mark.parametrize("address", ["node0", "node0:", ":1", "node0:http", "node0:70000"])
def test_a_bad_address_is_refused(address):
    with pytest.raises(ValueError, match="must be 'host:port'"):
        split_address(address)


@pytest.mark.parametrize(
    ("visible", "ranks", "shares"),
    [
        ("4,5,6,7", 2, [[0, 1], [2, 3]]),
        ("0,1,2", 2, [[0], [1]]),
        ("0,1", 1, [None]),
        ("3", 2, [None, None]),
    ],
)
def test_gpus_are_shared_equally(export, visible, ranks, shares):
    export({"CUDA_VISIBLE_DEVICES": visible})
    assert [gpu_share(rank, ranks) for rank in range(ranks)] == shares
    export({"JAX_LOCAL_DEVICE_IDS": "1"})
    assert gpu_share(0, ranks) is None
