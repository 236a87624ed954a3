"""Keeps the ranks of a job in step over a checkpoint: all succeed, or all raise the same error."""

import itertools
import json
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import jax

from gradreduce import cluster
from gradreduce.checkpoint._stored import Damaged
from gradreduce.core import jax_private

T = TypeVar("T")

# An error reaches the other ranks as the first of these that it is.
_ERRORS = Damaged, FileExistsError, FileNotFoundError, OSError, TypeError, ValueError, ImportError
_PATIENCE_SECONDS = 5.0
# Before each look, as a network file system may take a moment to show another machine's files.
_PAUSES_SECONDS = 0, 0.1, 0.4, 1.5, 3


@dataclass(frozen=True)
class Ranks:
    """Those who make a call together."""

    call: str
    own: int = 0
    count: int = 1
    in_background: bool = False  # whether the script makes other collective calls meanwhile

    def share(self, work: Callable[[], tuple[T, Any]]) -> tuple[T, list[Any]]:
        """Runs `work` on every rank. It gives a result to keep, and a JSON value for all to see."""
        if self.count == 1:
            kept, value = work()
            return kept, [value]
        failure = None
        try:
            kept, value = work()
            text = json.dumps({"value": value})
        except Exception as error:
            kinds = (index for index, kind in enumerate(_ERRORS) if isinstance(error, kind))
            failure, text = error, json.dumps({"kind": next(kinds, None), "error": str(error)})
        texts = cluster.allgather_text(text, self.call, self.in_background)
        reports = [json.loads(x) for x in texts]
        failed = [rank for rank, report in enumerate(reports) if "error" in report]
        if not failed:
            return kept, [report["value"] for report in reports]
        # Callers go on after damage, so any other error comes first.
        rank = min(failed, key=lambda rank: reports[rank]["kind"] == _ERRORS.index(Damaged))
        if rank == self.own and failure is not None:
            raise failure
        kind = reports[rank]["kind"]
        message = f"On rank {rank}: {reports[rank]['error']}"
        raise (RuntimeError if kind is None else _ERRORS[kind])(message) from failure

    def gather(self, work: Callable[[], Any]) -> list[Any]:
        """Runs `work` on every rank, and returns the JSON value that it gave on each."""
        return self.share(lambda: (None, work()))[1]

    def on_first(self, work: Callable[[], Any]) -> Any:
        """Runs `work` on rank 0, and returns its value on all."""
        return self.gather(lambda: None if self.own else work())[0]

    def see_alike(self, directory: str, look: Callable[[], Any]) -> Any:
        """What `look` finds in the directory, which must be the same on every rank."""
        for pause in _PAUSES_SECONDS:
            time.sleep(pause)
            first, *others = self.gather(look)
            if all(found == first for found in others):
                return first
        rank = 1 + [found == first for found in others].index(False)
        raise RuntimeError(
            f"The checkpoint folder {directory} is not shared: rank {rank} does not see in it "
            f"what rank 0 does. Give every rank the same directory, on a network file system or "
            f"in a bucket."
        )


def whole_job(call: str) -> Ranks:
    return Ranks(call, cluster.rank(), cluster.size())


class _Meetings:
    """For a call that all ranks usually make, but that one may make by itself."""

    def __init__(self) -> None:
        self._numbers = itertools.count()
        self._patience = _PATIENCE_SECONDS

    def whoever_calls(self, call: str) -> Ranks:
        """The whole job if all of it comes soon, and otherwise this rank alone."""
        if not jax.distributed.is_initialized() or cluster.size() == 1:
            return Ranks(call)
        meeting = f"gradreduce/meeting/{next(self._numbers)}"
        is_last = jax_private.store_increment(f"{meeting}/arrived") == cluster.size()
        if not is_last and self._patience:
            jax_private.store_wait(f"{meeting}/decided", self._patience)
        # The first to stop waiting decides for all, so no rank is left waiting for one that went.
        if jax_private.store_increment(f"{meeting}/deciders") == 1:
            jax_private.store_put(f"{meeting}/verdict/all", b"yes" if is_last else b"no")
            jax_private.store_put(f"{meeting}/decided", b"")
        while not jax_private.store_wait(f"{meeting}/decided", _PATIENCE_SECONDS):
            pass
        if jax_private.store_list(f"{meeting}/verdict")["all"] == b"yes":
            return whole_job(call)
        self._patience = 0  # The ranks' counts of calls may now differ for good.
        return Ranks(call)


whoever_calls = _Meetings().whoever_calls
