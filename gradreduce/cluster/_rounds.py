"""An all-gather of byte strings through JAX's key-value store, which compiles nothing."""

import time

from gradreduce.cluster._failure import name_ranks
from gradreduce.core import jax_private as store

_FINISH = "gradreduce/finish"
# Waits are cut into slices, between which Python can handle Ctrl-C.
_SLICE_SECONDS = 0.5


class Rounds:
    """Numbered rounds, in each of which every rank posts one value and reads them all."""

    def __init__(self, rank: int, size: int, timeout: float) -> None:
        self._rank = rank
        self._size = size
        self.timeout = timeout
        self._number = 0
        self._unfinished_call: str | None = None

    def gather(self, value: bytes, call: str) -> list[bytes]:
        """Every rank's value for the next round. `call` names the caller in errors."""
        if self._unfinished_call is not None:
            raise RuntimeError(
                f"Cannot call {call}: the ranks are out of step, because an earlier "
                f"{self._unfinished_call} did not complete. Restart the job."
            )
        self._unfinished_call = call
        directory = f"gradreduce/round/{self._number}"
        if self._post(directory, value):
            # Whoever has posted to this round has read the one before.
            store.store_delete(f"gradreduce/round/{self._number - 1}")
            store.store_put(f"{directory}/complete", b"")
        else:
            self._wait(directory, f"call {call}")
        values = store.store_list(f"{directory}/values")
        self._number += 1
        self._unfinished_call = None
        return [values[str(rank)] for rank in range(self._size)]

    def finish(self) -> None:
        """Marks this rank's program as over, and waits until every rank's is."""
        if self._post(_FINISH, b""):
            store.store_put(f"{_FINISH}/complete", b"")
        else:
            self._wait(_FINISH, "finish")

    def _post(self, directory: str, value: bytes) -> bool:
        """Returns whether this rank was the last to post, and so must release the others."""
        store.store_put(f"{directory}/values/{self._rank}", value)
        return store.store_increment(f"{directory}/count") == self._size

    def _wait(self, directory: str, action: str) -> None:
        waited = 0.0
        while True:
            start = time.monotonic()
            if store.store_wait(f"{directory}/complete", min(_SLICE_SECONDS, self.timeout)):
                return
            # A slice counts for little more than its length if the job was suspended during it.
            waited += min(time.monotonic() - start, 2 * _SLICE_SECONDS)
            finished = self._posted(_FINISH) if directory != _FINISH else set()
            if not finished and waited < self.timeout:
                continue
            missing = set(range(self._size)) - self._posted(directory)
            if missing & finished:
                raise TimeoutError(
                    f"{name_ranks(missing & finished)} reached the end of the program and will "
                    f"never {action}. Every rank must make the same calls in the same order."
                )
            if missing and waited >= self.timeout:
                raise TimeoutError(
                    f"{name_ranks(missing)} did not {action} within {self.timeout:g} s of rank "
                    f"{self._rank}. If that is only slowness, raise gr.init(timeout=...)."
                )

    def _posted(self, directory: str) -> set[int]:
        return {int(rank) for rank in store.store_list(f"{directory}/values")}
