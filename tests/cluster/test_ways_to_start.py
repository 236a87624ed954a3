"""Jobs started by other launchers, by `jax.distributed`, and by ours on two machines."""

import contextlib
import json
import os
import re
import subprocess

import jobs
import pytest

REPORT = """
import json, os, sys
import jax, numpy as np
import gradreduce.cluster as gr
{start}
rank = gr.rank()
try:
    objects = gr.allgather_object(rank)
except RuntimeError as error:
    objects = str(error)
gr.barrier()
os.write(1, ("report " + json.dumps({{
    "place": [rank, gr.size(), gr.local_rank()],
    "sum": jax.pmap(lambda x: jax.lax.psum(x, "i"), "i")(np.array([rank + 1])).item(),
    "text": gr.allgather_text(str(rank), "text"),
    "array": gr.allreduce(np.array(rank + 5), "min").item(),
    "objects": objects,
}}) + "\\n").encode())
"""


def check_reports(results, *, has_secret):
    assert [result.status for result in results] == [0] * len(results), results
    lines = re.findall(r"report (\{.*\})", "".join(result.stdout for result in results))
    reports = sorted(map(json.loads, lines), key=lambda report: report["place"])
    assert len(reports) == 2, results
    for rank, report in enumerate(reports):
        objects = report.pop("objects")
        assert report == {"place": [rank, 2, rank], "sum": 3, "text": ["0", "1"], "array": 5}
        if has_secret:
            assert objects == [0, 1]
        else:
            assert "Set the environment variable GRADREDUCE_SECRET" in objects


def reports_of(ranks):
    return [rank.wait() for rank in ranks]


@pytest.mark.slow
@jobs.needs_mpirun
def test_mpirun_on_one_machine_needs_no_settings():
    check_reports([jobs.mpirun(REPORT.format(start="gr.init()"))], has_secret=True)


def slurm(rank, address):
    step = {"SLURM_STEP_NUM_TASKS": 2, "SLURM_PROCID": rank, "SLURM_LOCALID": rank}
    return {**step, "GRADREDUCE_COORDINATOR": address}


def pytorch(rank, address):
    host, port = address.split(":")
    return {"WORLD_SIZE": 2, "RANK": rank, "MASTER_ADDR": host, "MASTER_PORT": port}


def tpu_pod(rank, address):
    host, port = address.split(":")
    hosts = {"TPU_WORKER_HOSTNAMES": f"{host},{host}", "TPU_WORKER_ID": rank}
    return {**hosts, "JAX_COORDINATOR_PORT": port}


@pytest.mark.parametrize(
    "describe", [pytorch, *(pytest.param(f, marks=pytest.mark.slow) for f in (slurm, tpu_pod))]
)
def test_another_launchers_job_without_a_secret_refuses_only_pickles(fork, describe):
    ranks = fork.ranks(REPORT.format(start="gr.init()"), describe=describe)
    check_reports(reports_of(ranks), has_secret=False)


ADOPT = """
jax.distributed.initialize(
    sys.argv[1], 2, int(sys.argv[2]),
    coordinator_bind_address=sys.argv[1], cluster_detection_method="deactivate",
)
assert gr.allgather_text("a", "before init") == ["a", "a"]
assert list(gr.together(range(1 + gr.rank()))) == [0]
gr.init(interface="lo" if sys.platform == "linux" else "lo0")
"""


@pytest.mark.parametrize("has_secret", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_job_that_the_script_started_with_jax_is_adopted(fork, has_secret):
    environment = {"GRADREDUCE_SECRET": "0123abcd" * 4} if has_secret else {}
    ranks = fork.ranks(REPORT.format(start=ADOPT), describe=lambda *_: environment)
    check_reports(reports_of(ranks), has_secret=has_secret)


@pytest.mark.slow
def test_an_adopted_job_ends_when_a_rank_fails(fork):
    source = REPORT.format(start=ADOPT) + "import time; time.sleep(600 / (1 - rank))"
    first, _ = reports_of(fork.ranks(source, describe=lambda *_: {}))
    assert first.status == 1 and "because rank 1 raised ZeroDivisionError" in first.stderr, first


@pytest.mark.slow
def test_an_adopted_job_whose_second_port_is_closed_warns_and_works(fork):
    firewall = """
from gradreduce.cluster import _init, _network
_init._LATE_RENDEZVOUS_SECONDS = 0.3
_network.socket.create_connection = lambda *_, **__: open("")
"""
    source = REPORT.format(start=firewall + ADOPT) + "assert not gr.stop_requested()"
    results = reports_of(fork.ranks(source, describe=lambda *_: {}))
    check_reports(results, has_secret=False)
    assert all("Not every rank could reach rank 0" in result.stderr for result in results)


@pytest.mark.slow
def test_the_script_may_shut_jax_down_itself(fork):
    source = REPORT.format(start="gr.init()")
    source += "jax.distributed.shutdown()\nimport time\ntime.sleep(1.5 * rank)"
    check_reports(reports_of(fork.ranks(source)), has_secret=True)


@pytest.mark.slow
def test_a_spawned_worker_stays_out_of_the_job_and_knows_its_parents_place(fork):
    source = """
        import multiprocessing
        import jax
        import gradreduce as gr
        gr.init()

        def place():
            return [gr.rank(), gr.size(), gr.local_size(), jax.distributed.is_initialized()]

        if __name__ == "__main__":
            if gr.rank() == 0:
                with multiprocessing.get_context("spawn").Pool(1) as pool:
                    print(pool.apply(place))
            gr.barrier()
    """
    result = fork.launcher(source, "-np", 2).wait()
    assert (result.status, result.lines(0)) == (0, ["[0, 2, 2, False]"]), result


@pytest.fixture
def two_machines():
    """Two network namespaces, joined by the links `main` (10.0.0.x) and `side` (10.0.1.x)."""
    names = [f"gradreduce-test-{os.getpid()}-{index}" for index in range(2)]

    def ip(command):
        subprocess.run(["ip", *command.split()], check=True, capture_output=True)

    with contextlib.ExitStack() as stack:
        try:
            for name in names:
                ip(f"netns add {name}")
                stack.callback(ip, f"netns delete {name}")
        except (OSError, subprocess.CalledProcessError):
            pytest.skip("cannot make network namespaces")
        for subnet, link in enumerate(["main", "side"]):
            ip(f"-n {names[0]} link add name {link} type veth peer name {link} netns {names[1]}")
            for index, name in enumerate(names):
                ip(f"-n {name} address add 10.0.{subnet}.{index + 1}/24 dev {link}")
                ip(f"-n {name} link set dev {link} up")
                ip(f"-n {name} link set dev lo up")

        def run(source, options=(), env=None):
            path = stack.enter_context(jobs.script_file(source))
            flags = ["-np", 1, "--nnodes", 2, "--master-addr", "10.0.0.1", *options]
            commands = [
                ["ip", "netns", "exec", name, *jobs.LAUNCHER, *flags, "--node-rank", index, path]
                for index, name in enumerate(names)
            ]
            launchers = [stack.enter_context(jobs.Process(command, env)) for command in commands]
            return [launcher.wait() for launcher in launchers]

        yield run


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "env", "used"),
    [
        ("", {}, "main"),
        ("", {"GLOO_SOCKET_IFNAME": "side"}, "side"),
        ("interface='side'", {"GLOO_SOCKET_IFNAME": "main"}, "side"),
    ],
)
def test_collectives_between_machines_use_the_chosen_interface(two_machines, arguments, env, used):
    source = f"""
        import json, pathlib
        import jax, numpy as np
        import gradreduce.cluster as gr
        gr.init({arguments})
        total = jax.pmap(lambda x: jax.lax.psum(x, "i"), "i")(np.ones((1, 2**20), np.float32))
        assert (np.asarray(total) == 2).all()
        gr.barrier()
        rows = [row.split() for row in pathlib.Path("/proc/net/dev").read_text().splitlines()[2:]]
        print(json.dumps([row[0][:-1] for row in rows if int(row[9]) > 2**21]))
    """
    for rank, result in enumerate(two_machines(source, env=env)):
        assert result.status == 0, result
        assert result.json(rank) == [used]


@pytest.mark.slow
@pytest.mark.parametrize("victim", [0, 1])
def test_both_machines_restart_when_a_rank_is_killed_on_one(two_machines, victim):
    source = f"""
        import os, signal, time
        import gradreduce.cluster as gr
        gr.init()
        restarts = int(os.environ["GRADREDUCE_RESTART_COUNT"])
        print(gr.allgather_object(restarts))
        gr.barrier()
        if restarts == 0:
            os.kill(os.getpid(), signal.SIGKILL) if gr.rank() == {victim} else time.sleep(600)
    """
    results = two_machines(source, ["--max-restarts", 1], {"GRADREDUCE_SECRET": "0123abcd" * 4})
    for rank, result in enumerate(results):
        assert result.status == 0, result
        assert result.lines(rank) == ["[0, 0]", "[1, 1]"]
        assert f"gradreduce: rank {victim} was killed" in result.stderr, result
