"""Ends this process as soon as any rank fails, whoever launched the job."""

import contextlib
import dataclasses
import json
import logging
import os
import selectors
import sys
import threading
import time
import traceback
from collections.abc import Iterable
from pathlib import Path
from typing import NoReturn

from gradreduce.cluster import _variables
from gradreduce.cluster._network import Link

_TICK_SECONDS = 0.25
# How long ranks have after a failure to run their exit handlers and say where they were.
CLEANUP_SECONDS = 1.0
_REPORT_FILE = "failures"


@dataclasses.dataclass(frozen=True)
class Failure:
    """The rank at fault, what it did ("raised ..."), and the exit status that the job takes."""

    rank: int
    cause: str
    status: int = 1
    is_unexplained: bool = False  # The rank vanished; only its launcher can know why.

    def __str__(self) -> str:
        return f"rank {self.rank} {self.cause}"


def report(failure: Failure) -> None:
    """Tells our launcher, if it started this process."""
    directory = os.environ.get(_variables.RUN_DIRECTORY)
    if directory:
        with contextlib.suppress(OSError), Path(directory, _REPORT_FILE).open("a") as file:
            file.write(json.dumps(dataclasses.asdict(failure)) + "\n")


def first_report(directory: str) -> Failure | None:
    """The earliest failure that a rank reported. Later ones are its consequences."""
    try:
        with Path(directory, _REPORT_FILE).open() as file:
            return Failure(**json.loads(file.readline()))
    except (OSError, ValueError):
        return None


def name_ranks(ranks: Iterable[int]) -> str:
    """Words such as "rank 1" or "ranks 1, 2", cut short where there are many."""
    numbers = [str(rank) for rank in sorted(ranks)]
    more = f" and {len(numbers) - 16} more" if len(numbers) > 16 else ""
    return f"{'rank' if len(numbers) == 1 else 'ranks'} {', '.join(numbers[:16])}{more}"


class Lifeline:
    """Watches the links that the roll call left. Rank 0 passes on what it learns to the others."""

    def __init__(self, rank: int, links: dict[int, Link], timeout: float) -> None:
        self._rank = rank
        self._links = dict(links)
        self.timeout = timeout
        self._lock = threading.Lock()
        self._has_left = False
        self.failure: Failure | None = None
        # A forked data loader would otherwise hold the links open after this process has died.
        os.register_at_fork(after_in_child=self._close_links)
        threading.Thread(target=self._watch, name="gradreduce-lifeline", daemon=True).start()

    def announce(self, failure: Failure) -> bool:
        """Tells the job of its first failure and returns True. This process then ends shortly."""
        with self._lock:
            if self.failure is not None:
                return False
            self.failure = failure
            report(failure)
            for link in list(self._links.values()):
                link.send(failure=dataclasses.asdict(failure))
        return True

    def leave(self) -> None:
        """Tells the job that this rank's end is no failure."""
        with self._lock:
            self._has_left = True
            for link in list(self._links.values()):
                link.send(goodbye=True)

    def end_process(self) -> NoReturn:
        """Exits with the failure's status, skipping JAX's shutdown, which waits for all ranks."""
        assert self.failure is not None
        # Rank 0 goes last, since JAX aborts noisily in a rank that loses its coordinator.
        deadline = time.monotonic() + CLEANUP_SECONDS
        while self._rank == 0 and self._links and time.monotonic() < deadline:
            time.sleep(0.01)
        flusher = threading.Thread(target=_flush_output, daemon=True)  # It may block for good.
        try:
            flusher.start()
            flusher.join(0.5)
        except RuntimeError:  # Python 3.12 starts no thread at exit.
            _flush_output()
        os._exit(self.failure.status)

    def _watch(self) -> None:
        # Silence is counted in this thread's own beats, so that a job which is suspended as a
        # whole carries on when it is resumed.
        beat = min(10.0, self.timeout / 10)
        silent_beats = dict.fromkeys(self._links, 0)
        next_beat = time.monotonic()
        exit_time = float("inf")
        with selectors.DefaultSelector() as selector:
            for rank, link in self._links.items():
                selector.register(link, selectors.EVENT_READ, rank)
            while not self._has_left and time.monotonic() < exit_time:
                for key, _ in selector.select(min(_TICK_SECONDS, next_beat - time.monotonic())):
                    silent_beats[key.data] = 0
                    if not self._read(key.data):
                        selector.unregister(key.fileobj)
                        del self._links[key.data]
                if time.monotonic() >= next_beat:
                    next_beat = time.monotonic() + beat
                    self._beat(silent_beats, self.timeout / beat)
                if self.failure is not None:
                    exit_time = min(exit_time, time.monotonic() + CLEANUP_SECONDS)
                    others_need_rank_0 = self._rank == 0 and bool(self._links)
                    if self.failure.rank != self._rank and not others_need_rank_0:
                        break
        if self.failure is not None:
            self._links.clear()
            self.end_process()

    def _read(self, rank: int) -> bool:
        """Handles what `rank` sent, and returns whether it is still there."""
        link = self._links[rank]
        is_open = link.receive()
        messages, link.inbox = link.inbox, []
        for message in messages:
            if "goodbye" in message:
                return False
            if "failure" in message:
                self._follow(Failure(**message["failure"]))
        if not is_open:
            self._follow(Failure(rank, "was killed or crashed", is_unexplained=True))
        return is_open

    def _beat(self, silent_beats: dict[int, int], limit: float) -> None:
        for rank, link in list(self._links.items()):
            silent_beats[rank] += 1
            if silent_beats[rank] > limit:
                cause = f"has been silent for {self.timeout:g} s: it is stopped or cut off"
                self._follow(Failure(rank, cause))
            else:
                with self._lock:
                    link.send()

    def _follow(self, failure: Failure) -> None:
        if not self._has_left and self.announce(failure):
            note = f"gradreduce: rank {self._rank} stops{_main_thread_place()} because {failure}\n"
            with contextlib.suppress(OSError):
                os.write(2, note.encode(errors="replace"))

    def _close_links(self) -> None:
        for link in self._links.values():
            link.close()


def _main_thread_place() -> str:
    """The script's current line, which tells a rank that is stuck from those that wait for it."""
    frame = sys._current_frames().get(threading.main_thread().ident or 0)
    for caller, line in traceback.walk_stack(frame) if frame else ():
        if caller.f_globals.get("__name__") == "__main__":
            return f" at {os.path.basename(caller.f_code.co_filename)}:{line}"
    return ""


def _flush_output() -> None:
    logging.shutdown()
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(AttributeError, OSError, ValueError):
            stream.flush()
