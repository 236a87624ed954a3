"""Shows how far `gradreduce bench` has come."""

import sys
import time

import jax

QUIET_SECONDS = 5


class Progress:
    """Says on stderr what is being measured. Only the first process of a job does.

    It writes whole lines, since a log or a launcher that tags lines would garble a redrawn bar.
    """

    def __init__(self) -> None:
        self._started = self._last_line = time.monotonic()
        self._stage = ""

    def begin(self, stage: str) -> None:
        self._stage = stage
        self._write(stage)

    def count(self, done: int, total: int) -> None:
        """Shows how many of the stage's calls are done, unless the last line is recent."""
        if time.monotonic() - self._last_line >= QUIET_SECONDS:
            self._write(f"{self._stage}: call {done} of {total}")

    def _write(self, text: str) -> None:
        self._last_line = time.monotonic()
        minutes, seconds = divmod(int(self._last_line - self._started), 60)
        if jax.process_index() == 0:
            print(f"{minutes}:{seconds:02} {text}", file=sys.stderr, flush=True)
