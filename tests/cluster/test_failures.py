"""Every way in which a rank can fail ends the job, soon, with the rank named."""

import contextlib
import re
import signal
import sys

import jobs
import pytest

from gradreduce.cluster._network import reserved_loopback_address

TIMEOUT = 3
sees_exits = pytest.mark.skipif(sys.version_info < (3, 12), reason="needs our launcher on 3.11")

# All ranks finish their imports before any joins, so a short timeout is safe on a busy machine.
PRELUDE = """
import os, pathlib, signal, sys, time
import jax, numpy as np
import gradreduce as gr

directory = pathlib.Path(__file__).parent
(directory / f"{os.getpid()}.ready").touch()
while len(list(directory.glob("*.ready"))) < PROCESSES:
    time.sleep(0.01)

def now():
    print("fault at", time.time(), flush=True)

def sleep():
    time.sleep(600)

all_reduce = jax.pmap(lambda x: jax.lax.psum(x, "i"), "i")

def train():
    while True:
        all_reduce(np.ones(1)).block_until_ready()
"""
KILL = "os.kill(os.getpid(), signal.SIGKILL)"
STOP = "os.kill(os.getpid(), signal.SIGSTOP)"


def script(culprit, fault, others="sleep()", processes=2, arguments=""):
    return PRELUDE.replace("PROCESSES", str(processes)) + (
        f"gr.init({arguments})\ngr.barrier()\n"
        f"if gr.rank() == {culprit}:\n    now()\n    {fault}\nelse:\n    {others}\n"
    )


def seconds_after_fault(result):
    found = re.search(r"fault at ([\d.]+)", result.stdout)
    assert found, result
    return result.ended_at - float(found[1])


def verdict(result):
    return result.stderr.splitlines()[-1]


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("culprit", "fault", "others", "status", "cause"),
    [
        (1, "raise ValueError('bad batch')", "train()", 1, "raised ValueError: bad batch"),
        (0, "sys.exit(1)", "sleep()", 1, "exited with status 1"),
        (1, KILL, "train()", 137, "was killed by SIGKILL"),
        slow(0, KILL, "train()", 137, "was killed by SIGKILL"),
        slow(0, "1 / 0", "gr.barrier()", 1, "raised ZeroDivisionError"),
        slow(1, "sys.exit('no data')", "sleep()", 1, "exited with status 1: no data"),
        slow(1, "os._exit(9)", "pass", 9, "exited with status 9"),
        slow(1, "os.kill(os.getpid(), signal.SIGTERM); sleep()", "train()", 143, "was killed by"),
        slow(0, "sys.excepthook = print; 1 / 0", "sleep()", 1, "raised ZeroDivisionError"),
        slow(0, "import threading; threading.Thread(target=sleep).start(); exit(4)", "0", 4, "ex"),
    ],
)
def test_a_failing_rank_ends_the_job_within_5_s(culprit, fault, others, status, cause):
    result = jobs.run(script(culprit, fault, others))
    assert result.status == status, result
    assert verdict(result).startswith(f"gradreduce: rank {culprit} {cause}"), result
    assert seconds_after_fault(result) < 5


@pytest.mark.parametrize(
    ("culprit", "fault", "others", "message"),
    [
        (1, STOP, "train()", "gradreduce: rank 1 has been silent for 3 s"),
        (
            1,
            "sleep()",
            "gr.allgather_object(0)",
            r"rank 1 did not call allgather_object\(\) within",
        ),
        (
            1,
            "sleep()",
            "train()",
            r"rank 1 stops at script.py:\d+ because rank 0 raised .*Timed out",
        ),
        slow(0, STOP, "train()", "gradreduce: rank 0 has been silent for 3 s"),
        slow(0, "sleep()", "pass", "rank 0 did not finish within 3 s"),
    ],
)
def test_a_stopped_or_stuck_rank_ends_the_job_at_the_timeout(culprit, fault, others, message):
    result = jobs.run(script(culprit, fault, others), options=["--timeout", TIMEOUT])
    assert result.status == 1, result
    assert re.search(message, result.stderr), result
    assert TIMEOUT - 1 < seconds_after_fault(result) < TIMEOUT + 8


@pytest.mark.slow
@pytest.mark.parametrize("exit_name", ["sys.exit", "exit"])
def test_a_status_that_main_returns_ends_the_job(exit_name):
    source = f"""
        import sys, time
        from sys import exit
        import gradreduce as gr
        def main():
            gr.init()
            time.sleep(600 * gr.rank())
            print("fault at", time.time())
            return 5
        {exit_name}(main())
    """
    result = jobs.run(source)
    assert result.status == 5, result
    assert seconds_after_fault(result) < 5


@pytest.mark.slow
def test_a_rank_that_skips_a_call_and_finishes_is_named_without_waiting():
    result = jobs.run(script(1, "pass", "gr.allgather_object(0)"))
    assert result.status == 1, result
    assert "rank 1 reached the end of the program and will never call allgather" in verdict(result)
    assert seconds_after_fault(result) < 5


@pytest.mark.slow
def test_a_rank_that_never_starts_is_named():
    source = PRELUDE.replace("PROCESSES", "3")
    source += "sleep() if os.environ['GRADREDUCE_RANK'] == '1' else gr.init()"
    result = jobs.run(source, 3, options=["--timeout", TIMEOUT])
    assert result.status == 1, result
    assert "TimeoutError: rank 1 did not call gr.init() within 3 s" in verdict(result)


@pytest.mark.slow
def test_sigterm_to_the_launcher_is_not_swallowed_by_jax():
    with jobs.start(script(0, "train()", "train()"), options=["--grace", 600]) as process:
        process.await_output("fault at")
        process.popen.terminate()
        assert process.wait(20).status == 143


@pytest.mark.slow
def test_a_rank_may_be_later_to_the_first_collective_than_gloo_allows():
    total = "print(all_reduce(np.ones(2)))"
    result = jobs.run(script(1, f"time.sleep(45); {total}", total), 2, 2)
    assert result.status == 0, result
    assert result.lines(0) == ["[4. 4.]"]


@pytest.mark.slow
def test_exits_that_are_caught_forked_or_zero_are_no_failures():
    source = """
        import multiprocessing, sys, threading, time
        import gradreduce as gr
        gr.init()
        try:
            sys.exit(3)
        except SystemExit as error:
            assert error.code == 3
        child = multiprocessing.get_context("fork").Process(target=sys.exit, args=(4,))
        for side in (threading.Thread(target=sys.exit, args=(5,)), child):
            side.start()
            side.join()
        time.sleep(3 * gr.rank())
        print(child.exitcode)
        raise SystemExit(0)
    """
    result = jobs.run(source)
    assert (result.status, result.lines(0), result.lines(1)) == (0, ["4"], ["4"]), result


@contextlib.contextmanager
def started_by_hand(culprit, fault, processes):
    source = script(culprit, fault, "sleep()", processes, "sys.argv[1], *map(int, sys.argv[2:])")
    with contextlib.ExitStack() as stack:
        address = stack.enter_context(reserved_loopback_address())
        path = stack.enter_context(jobs.script_file(source))
        yield [
            stack.enter_context(jobs.Process([sys.executable, path, address, processes, rank]))
            for rank in range(processes)
        ]


@pytest.mark.parametrize(
    ("processes", "fault", "statuses", "cause"),
    [
        pytest.param(2, "raise SystemExit(7)", [7, 7], "exited with status 7", marks=sees_exits),
        slow(3, KILL, [1, -signal.SIGKILL, 1], "was killed or crashed"),
        slow(3, "[][0]", [1, 1, 1], "raised IndexError"),
        slow(2, f"{KILL} if os.fork() else time.sleep(8); os._exit(0)", [1, -9], "was killed"),
    ],
)
def test_a_failure_reaches_sleeping_ranks_without_any_launcher(processes, fault, statuses, cause):
    with started_by_hand(1, fault, processes) as ranks:
        for rank in ranks:
            rank.wait()
        results = [rank.so_far() for rank in ranks]
    assert [result.status for result in results] == statuses, results
    for result in results[::2]:
        assert f"because rank 1 {cause}" in result.stderr
    assert seconds_after_fault(results[1]) < 5


@pytest.mark.slow
@jobs.needs_mpirun
@sees_exits
def test_a_failing_rank_ends_an_mpirun_job_within_5_s():
    result = jobs.mpirun(script(1, "sys.exit(3)"))
    assert result.status == 3, result
    assert seconds_after_fault(result) < 5
