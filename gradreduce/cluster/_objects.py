"""Collectives on Python objects. Every rank must make the same calls in the same order."""

import numbers
import pickle
from collections.abc import Callable
from typing import Any, TypeVar, cast

from gradreduce.cluster import _pickling
from gradreduce.cluster._exchange import Payload, exchange
from gradreduce.cluster._job import Job, current_job

T = TypeVar("T")


def barrier() -> None:
    """Waits until every process has called it. A timeout names those that have not."""
    job = current_job()
    if job.size > 1:
        exchange(job, "barrier()", bytes, authenticate=False)


def broadcast_object(obj: T, root_rank: int = 0, name: str | None = None) -> T:
    """Returns the root's `obj` in every process.

    Args:
        obj: Anything that cloudpickle can pickle. It is ignored off the root, so pass None there.
        root_rank: The process that sends.
        name: A label that must be the same on all ranks and that appears in errors.
    """
    job = current_job()
    root_rank = checked_root(job, root_rank)
    call = f"broadcast_object(root_rank={root_rank}" + (")" if name is None else f", {name=})")
    return cast(T, broadcast_pickled(job, call, root_rank, lambda: obj, on_root=obj))


def allgather_object(obj: T, name: str | None = None) -> list[T]:
    """Returns every process's `obj`, in rank order.

    Args:
        obj: Anything that cloudpickle can pickle. Size and type may differ by rank.
        name: A label that must be the same on all ranks and that appears in errors.
    """
    job = current_job()
    if job.size == 1:
        return [obj]
    call = "allgather_object()" if name is None else f"allgather_object({name=})"
    payloads = exchange(job, call, lambda: _pickling.dumps(obj), authenticate=True)
    return [
        obj if rank == job.rank else _unpickle(payload, rank, call)
        for rank, payload in enumerate(payloads)
    ]


def allgather_text(text: str, name: str) -> list[str]:
    """Returns every process's `text`. It needs no secret, so never execute what it returns.

    `name` stands for the call in errors, as in "rank 1 did not call {name} within 600 s".
    """
    job = current_job()
    if job.size == 1:
        return [text]
    payload = text.encode(errors="surrogatepass")
    payloads = exchange(job, name, lambda: payload, authenticate=False)
    return [payload.decode(errors="surrogatepass") for payload in payloads]


def checked_root(job: Job, root_rank: int) -> int:
    """Refuses a root that is not a rank of the job."""
    if not isinstance(root_rank, numbers.Integral) or not 0 <= root_rank < job.size:
        raise ValueError(
            f"root_rank must be a rank of this job, from 0 to {job.size - 1}, not {root_rank!r}."
        )
    return int(root_rank)


def broadcast_pickled(
    job: Job, call: str, root_rank: int, make_object: Callable[[], Any], *, on_root: Any
) -> Any:
    """Returns `on_root` on the root, and elsewhere a copy of what `make_object` gives there."""
    if job.rank != root_rank:
        return _unpickle(exchange(job, call, bytes, authenticate=True)[root_rank], root_rank, call)
    if job.size > 1:
        exchange(job, call, lambda: _pickling.dumps(make_object()), authenticate=True)
    return on_root


def _unpickle(payload: Payload, sender: int, call: str) -> Any:
    try:
        return pickle.loads(payload)
    except Exception as error:
        raise RuntimeError(
            f"In {call}, the object from rank {sender} cannot be unpickled here: "
            f"{type(error).__name__}: {error}. All ranks need the same modules installed."
        ) from error
