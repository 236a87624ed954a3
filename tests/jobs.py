"""Runs scripts as real jobs of several processes, on loopback.

result = jobs.run("import gradreduce as gr; gr.init(); print(gr.rank())", processes=2)
assert result.status == 0, result
assert result.lines(1) == ["1"]
"""

import contextlib
import dataclasses
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import textwrap
import time
from pathlib import Path

import pytest

LAUNCHER = [sys.executable, "-m", "gradreduce", "run"]
# Generous, as the machine may be busy. Only a job that hangs waits this long.
LIMIT_SECONDS = 400

# How the variables begin by which launchers describe a job.
JOB_VARIABLES = (
    *("GRADREDUCE_", "OMPI_", "PMI", "SLURM_", "GLOO_", "TORCHELASTIC_", "TPU_WORKER_", "JOB_"),
    *("RANK", "WORLD_SIZE", "MASTER_", "JAX_COORDINATOR_", "JAX_PROCESS_", "JAX_NUM_PROCESSES"),
)

XLA_FLAGS = {}  # conftest.py sets this for the tests that may compile faster.

needs_mpirun = pytest.mark.skipif(not shutil.which("mpirun"), reason="Open MPI is not installed")


@dataclasses.dataclass(repr=False)
class Result:
    status: int
    stdout: str
    stderr: str
    ended_at: float  # By time.time(), for comparison with a time that a rank printed.

    @property
    def output(self):
        return self.stdout + self.stderr

    def lines(self, rank):
        """What one rank printed to stdout, less tags, blanks and Gloo's notes."""
        tag = f"[{rank}] "
        lines = [line[len(tag) :] for line in self.stdout.splitlines() if line.startswith(tag)]
        return [line for line in lines if line and not re.search(r"\[Gloo\]|peer ranks", line)]

    def json(self, rank):
        """The last line that a rank printed, parsed as JSON."""
        return json.loads(self.lines(rank)[-1])

    def __repr__(self):
        return f"status {self.status}\n--- stdout\n{self.stdout}\n--- stderr\n{self.stderr}"


def environment(extra=None):
    """This process's environment, less anything that describes a job, on the CPU."""
    dropped = (*JOB_VARIABLES, "JAX_NUM_CPU", "XLA_FLAGS")
    kept = {name: value for name, value in os.environ.items() if not name.startswith(dropped)}
    added = {k: str(v) for k, v in (extra or {}).items()}
    return {**kept, "JAX_PLATFORMS": "cpu", **XLA_FLAGS, **added}


class Process:
    """A command running in the background. Leaving its `with` block kills it."""

    def __init__(self, command, env=None, cwd=None):
        self._directory = tempfile.TemporaryDirectory()
        self._paths = [Path(self._directory.name, name) for name in ("stdout", "stderr")]
        with self._paths[0].open("w") as stdout, self._paths[1].open("w") as stderr:
            self.popen = subprocess.Popen(
                [str(part) for part in command],
                env=environment(env),
                cwd=cwd,
                stdin=subprocess.DEVNULL,
                stdout=stdout,
                stderr=stderr,
                start_new_session=True,
            )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        if self.popen.poll() is None:
            os.killpg(self.popen.pid, signal.SIGKILL)
            self.popen.wait()
        self._directory.cleanup()

    def so_far(self):
        stdout, stderr = (path.read_text(errors="replace") for path in self._paths)
        return Result(self.popen.poll(), stdout, stderr, time.time())

    def await_output(self, text, count=1):
        """Waits until `text` has appeared `count` times on stdout."""
        deadline = time.monotonic() + LIMIT_SECONDS
        while True:
            has_exited = self.popen.poll() is not None
            if (result := self.so_far()).stdout.count(text) >= count:
                return result
            assert not has_exited and time.monotonic() < deadline, f"no {text!r} in: {result}"
            time.sleep(0.02)

    def wait(self, limit=LIMIT_SECONDS):
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.popen.wait(limit)
        result = self.so_far()
        assert result.status is not None, f"still running after {limit} s: {result}"
        return result


@contextlib.contextmanager
def script_file(script):
    """`script` if it is a Path, else a temporary file that holds it as source code."""
    if isinstance(script, Path):
        yield script
        return
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "script.py")
        path.write_text(textwrap.dedent(script))
        yield path


@contextlib.contextmanager
def start(script, processes=2, devices=1, *, args=(), options=(), env=None, cwd=None):
    """Starts a script under the launcher and yields its Process. `options` are the launcher's."""
    with script_file(script) as path:
        launcher = [*LAUNCHER, "-np", processes, "--cpu-devices", devices, *options]
        with Process([*launcher, sys.executable, path, *args], env, cwd) as process:
            yield process


def run(script, processes=2, devices=1, *, limit=LIMIT_SECONDS, **settings):
    """Runs source code or a Path under the launcher, with `devices` CPU devices in each process."""
    with start(script, processes, devices, **settings) as process:
        return process.wait(limit)


def mpirun(script, processes=2, devices=1, *, args=(), env=None, cwd=None, limit=LIMIT_SECONDS):
    """Like `run`, under Open MPI, whose output has no tags. Mark the test `needs_mpirun`."""
    command = ["mpirun", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none"]
    command += ["--host", f"localhost:{processes}", "--mca", "oob_tcp_if_include", "lo"]
    env = {"JAX_NUM_CPU_DEVICES": devices, **(env or {})}
    with (
        script_file(script) as path,
        Process([*command, "-np", processes, sys.executable, path, *args], env, cwd) as process,
    ):
        return process.wait(limit)
