"""The job that this process belongs to."""

import dataclasses
import os
from collections.abc import Callable

import jax

from gradreduce.cluster import _variables
from gradreduce.cluster._lifeline import Lifeline
from gradreduce.cluster._store import Payload, Store
from gradreduce.core import jax_private


@dataclasses.dataclass
class Job:
    """This process's view of its job."""

    rank: int
    size: int
    store: Store
    local_rank: int | None = None
    local_size: int = 1
    own_secret: str | None = dataclasses.field(default=None, repr=False)
    steps: int = 0
    lifeline: Lifeline | None = None  # Once `init` has set up fast failure.

    def allgather(
        self, call: str, make_payload: Callable[[], Payload], *, signed: bool = False
    ) -> list[Payload]:
        """Every rank's payload, in rank order. With `signed`, it proves the job's secret."""
        if self.size == 1:
            return [make_payload()]
        secret = os.fsencode(self.own_secret or os.environ.get(_variables.SECRET, ""))
        return self.store.allgather(call, make_payload, secret if signed else None)


_job: Job | None = None


def joined_job() -> Job | None:
    """The job joined by `init` or by `jax.distributed.initialize`, if there is one."""
    global _job
    if _job is None and jax.distributed.is_initialized():
        rank, size = jax_private.process_id_and_count()
        _job = Job(rank, size, Store(rank, size, _variables.timeout_seconds()))
    return _job


def current_job() -> Job:
    """The joined job, or else a job of this process alone."""
    job = joined_job()
    if job is not None:
        return job
    launched = _variables.integer(_variables.SIZE) or 1
    if launched > 1:
        raise RuntimeError(
            f"This is one of {launched} processes, but it has not joined them. Call gr.init() at "
            "the start of the script."
        )
    return Job(0, 1, Store(0, 1, _variables.DEFAULT_TIMEOUT), local_rank=0)


def count_step() -> None:
    """Call it just before starting a compiled program that every rank must run."""
    if _job is not None:
        _job.steps += 1


def rank() -> int:
    """This process's number in the job, from 0. It counts processes, not devices."""
    return current_job().rank


def size() -> int:
    """The number of processes in the job: 1 when run alone."""
    return current_job().size


def local_rank() -> int:
    """This process's number among the job's processes on its machine, from 0."""
    job = current_job()
    if job.local_rank is None and job.size > 1:
        raise RuntimeError(
            "The local rank is not known yet. Call gr.init() after jax.distributed.initialize()."
        )
    return job.local_rank or 0
