import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import jobs
import pytest

from gradreduce.cluster._network import reserved_loopback_address

LAUNCH = "import sys, gradreduce.cli; sys.exit(gradreduce.cli.main(sys.argv[1:]))"


@pytest.fixture(autouse=True)
def outside_any_job(monkeypatch):
    """The suite may itself have been started by a launcher."""
    for name in list(os.environ):
        if name.startswith(jobs.JOB_VARIABLES):
            monkeypatch.delenv(name)


class Forked(jobs.Process):
    """Runs a script in a fork of the server, which saves the seconds that importing JAX takes."""

    def __init__(self, server, argv, env):
        self._directory = tempfile.TemporaryDirectory()
        self._paths = [Path(self._directory.name, name) for name in ("stdout", "stderr")]
        for path in self._paths:
            path.touch()
        argv, env = list(map(str, argv)), jobs.environment(env)
        request = {"directory": self._directory.name, "argv": argv, "env": env}
        print(json.dumps(request), file=server.stdin, flush=True)
        self.popen = self
        self.pid = self._await("pid", jobs.LIMIT_SECONDS)

    def _await(self, name, seconds):
        deadline, path = time.monotonic() + seconds, Path(self._directory.name, name)
        while not (path.exists() and path.read_text().endswith("\n")):
            if time.monotonic() > deadline:
                return None
            time.sleep(0.02)
        return int(path.read_text())

    def poll(self):
        return self._await("status", -1)

    def send_signal(self, number):
        os.kill(self.pid, number)

    def wait(self, limit=90):
        assert self._await("status", limit) is not None, f"still running: {self.so_far()}"
        return self.so_far()

    def __exit__(self, *_):
        if self.poll() is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.pid, signal.SIGKILL)
            self.wait()
        self._directory.cleanup()


class Forks:
    """Starts processes, and ends those that are left when the test is over."""

    def __init__(self, server, stack):
        self._server, self._stack = server, stack

    def script(self, source, args=(), env=None):
        path = self._stack.enter_context(jobs.script_file(source))
        return self._stack.enter_context(Forked(self._server, [path, *args], env))

    def ranks(self, source, size=2, *, env=None, describe=None, args=()):
        """Ranks with no launcher. `describe(rank, address)` gives the variables of another one."""
        address = self._stack.enter_context(reserved_loopback_address())

        def ours(rank, address):
            place = {"SIZE": size, "RANK": rank, "COORDINATOR": address, "SECRET": "0123abcd" * 4}
            return {f"GRADREDUCE_{name}": value for name, value in place.items()}

        variables = [(describe or ours)(rank, address) | (env or {}) for rank in range(size)]
        return [self.script(source, [*args, address, r], variables[r]) for r in range(size)]

    def launcher(self, source, *options, args=(), env=None):
        """`gradreduce run`, whose ranks start from scratch."""
        path = self._stack.enter_context(jobs.script_file(source))
        return self.script(LAUNCH, ["run", *options, sys.executable, path, *args], env)


@pytest.fixture(scope="session")
def fork_server():
    command = [sys.executable, "-u", Path(__file__).parent / "scripts" / "fork_server.py"]
    env = jobs.environment({"JAX_NUM_CPU_DEVICES": 1})
    with subprocess.Popen(command, stdin=subprocess.PIPE, text=True, env=env) as server:
        yield server


@pytest.fixture
def fork(fork_server):
    with contextlib.ExitStack() as stack:
        yield Forks(fork_server, stack)


@pytest.fixture(scope="module")
def module_fork(fork_server):
    with contextlib.ExitStack() as stack:
        yield Forks(fork_server, stack)
