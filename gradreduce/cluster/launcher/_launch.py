"""Starts this machine's ranks, and ends them all when one fails."""

import contextlib
import dataclasses
import os
import secrets
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator

from gradreduce.cluster import _network, _variables
from gradreduce.cluster._lifeline import CLEANUP_SECONDS, Failure, first_report
from gradreduce.cluster.launcher import _python_main, _reaper
from gradreduce.cluster.launcher._worker import Worker, output_lock, usable_cores

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)


@dataclasses.dataclass(frozen=True)
class LaunchPlan:
    """What `gradreduce run` was asked to do. Its `--help` describes each field."""

    command: list[str]
    processes: int
    nodes: int
    node_rank: int
    coordinator: str | None  # None for a job on one machine.
    max_restarts: int
    timeout: float | None
    grace: float
    interface: str | None
    cpu_devices: int | None
    pin: bool


def launch(plan: LaunchPlan) -> int:
    """Runs the job to its end, restarts included, and returns the launcher's exit status."""
    with _caught_signals() as signals:
        restart_count = 0
        while True:
            failure = _Attempt(plan, restart_count, signals).run()
            if signals:
                _say(f"stopped by {signal.Signals(signals[0]).name}")
                return 128 + signals[0]
            if failure is None:
                return 0
            _say(str(failure))
            if restart_count == plan.max_restarts:
                return failure.status
            restart_count += 1
            _say(f"restart {restart_count} of {plan.max_restarts}")


class _Attempt:
    """One run of the ranks, from their start until none of their processes is left."""

    def __init__(self, plan: LaunchPlan, restart_count: int, signals: list[int]) -> None:
        self._plan = plan
        self._restart_count = restart_count
        self._signals = signals
        self._workers: list[Worker] = []
        self._failed: list[Worker] = []
        self._directory = tempfile.mkdtemp(prefix="gradreduce-")
        self._reaper = subprocess.Popen(
            [sys.executable, "-IS", _reaper.__file__, _variables.RUN_DIRECTORY, self._directory],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            bufsize=0,
            start_new_session=True,
        )

    def run(self) -> Failure | None:
        with self._reaper, _network.reserved_loopback_address() as loopback:
            failure = self._start(self._plan.coordinator or loopback)
            if failure is None:
                self._wait(until=lambda: bool(self._failed or self._signals or self._report()))
                self._wait(until=lambda: bool(self._signals), seconds=CLEANUP_SECONDS)
            report, failed = self._report(), list(self._failed)
            self._stop()
        for worker in self._workers:
            while not worker.await_output(0.5) and output_lock.locked() and not self._signals:
                pass
        return failure or _blame(report, failed)

    def _start(self, coordinator: str) -> Failure | None:
        plan = self._plan
        cores = usable_cores()
        each = len(cores) // plan.processes if plan.pin else 0
        shared = self._shared_environment(coordinator, len(cores) or os.cpu_count() or 1)
        for local_rank in range(plan.processes):
            rank = plan.node_rank * plan.processes + local_rank
            env = {**shared, _variables.RANK: str(rank), _variables.LOCAL_RANK: str(local_rank)}
            share = cores[local_rank * each : (local_rank + 1) * each]
            try:
                worker = Worker(rank, _python_main.wrapped(plan.command), env, share)
            except OSError as error:
                status = 127 if isinstance(error, FileNotFoundError) else 126  # As shells do.
                return Failure(rank, f"cannot run {plan.command[0]!r}: {error.strerror}", status)
            self._workers.append(worker)
            self._tell_reaper(f"+{worker.pid}")
        return None

    def _shared_environment(self, coordinator: str, core_count: int) -> dict[str, str]:
        plan = self._plan
        settings = {
            _variables.COORDINATOR: coordinator,
            _variables.SIZE: plan.nodes * plan.processes,
            _variables.RESTART_COUNT: self._restart_count,
            _variables.RUN_DIRECTORY: self._directory,
            _variables.SECRET: secrets.token_hex(32) if plan.nodes == 1 else None,
            _variables.TIMEOUT: plan.timeout,
            _variables.INTERFACE: plan.interface,
            "JAX_NUM_CPU_DEVICES": plan.cpu_devices,
            "JAX_PLATFORMS": "cpu" if plan.cpu_devices else None,
        }
        return {
            "PYTHONUNBUFFERED": "1",
            "OMP_NUM_THREADS": str(max(1, core_count // plan.processes)),
            **os.environ,
            **{name: str(value) for name, value in settings.items() if value is not None},
        }

    def _report(self) -> Failure | None:
        return first_report(self._directory)

    def _wait(self, until: Callable[[], bool], seconds: float = float("inf")) -> None:
        """Returns when no rank is left, the condition holds, or the time is up."""
        deadline = time.monotonic() + seconds
        while True:
            for worker in self._workers:
                if worker.has_just_exited():
                    self._tell_reaper(f"-{worker.pid}")
                    if worker.status:
                        self._failed.append(worker)
            running = any(worker.status is None for worker in self._workers)
            if not running or until() or time.monotonic() > deadline:
                return
            time.sleep(0.05)

    def _stop(self) -> None:
        self._send(self._signals[0] if self._signals else signal.SIGTERM)
        self._send(signal.SIGCONT)  # A stopped rank handles no signal.
        # A second Ctrl-C cuts the grace period short.
        self._wait(until=lambda: len(self._signals) > 1, seconds=self._plan.grace)
        self._send(signal.SIGKILL)
        self._wait(until=lambda: False, seconds=10)

    def _send(self, number: int) -> None:
        for worker in self._workers:
            worker.send_signal(number)

    def _tell_reaper(self, line: str) -> None:
        assert self._reaper.stdin is not None
        with contextlib.suppress(BrokenPipeError):
            self._reaper.stdin.write(f"{line}\n".encode())


def _blame(report: Failure | None, failed: list[Worker]) -> Failure | None:
    """The failure that caused the others. `failed` holds the ranks that ended unprompted."""
    if report is not None and not report.is_unexplained:
        return report
    suspects = [worker for worker in failed if report is None or worker.rank == report.rank]
    if not suspects:
        return report
    # JAX aborts or exits in the ranks that lose their coordinator, so other signals come first.
    worker = min(suspects, key=lambda w: (w.status or 0) > 0 or w.status == -signal.SIGABRT)
    assert worker.status is not None
    if worker.status < 0:
        return Failure(
            worker.rank, f"was killed by {_signal_name(-worker.status)}", 128 - worker.status
        )
    last_words = f"; its last error output: {worker.last_error_line[:500]}"
    cause = f"exited with status {worker.status}{last_words if worker.last_error_line else ''}"
    return Failure(worker.rank, cause, worker.status)


def _signal_name(number: int) -> str:
    try:
        name = signal.Signals(number).name
    except ValueError:
        return f"signal {number}"
    return f"{name} (often a sign that memory ran out)" if number == signal.SIGKILL else name


@contextlib.contextmanager
def _caught_signals() -> Iterator[list[int]]:
    """A list that collects the signals which ask the launcher to stop."""
    caught: list[int] = []
    previous = {
        number: signal.signal(number, lambda number, _: caught.append(number))
        for number in _STOP_SIGNALS
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN  # As by nohup.
    }
    try:
        yield caught
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def _say(message: str) -> None:
    with contextlib.suppress(OSError):
        print(f"gradreduce: {message}", file=sys.stderr, flush=True)
