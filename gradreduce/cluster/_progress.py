"""How far this rank has come, and what it means when the ranks' accounts do not fit together."""

import contextlib
import dataclasses
import dis
import sys
import threading
from collections.abc import Iterator
from types import FrameType

import jax

from gradreduce.cluster._failure import SAME_CALLS, Failure, name_ranks
from gradreduce.core import jax_private

END = "the end of the program"  # Stands for the call in which a rank that has finished waits.
_NEW_SHAPE = "check_agreement(batch)"
_SAME_SHAPES = (
    "All ranks need batches of the same shape at each step: drop the short batch, or pad it and "
    "give TrainStep a weight_fn."
)
SAME_LENGTHS = "Give all ranks the same number of batches, or loop over gr.together(loader)."


@dataclasses.dataclass
class Progress:
    """One rank's account. Calls are the collectives that its main thread makes on the host."""

    steps: int = 0
    batch: object = ""  # The shapes in the latest step.
    calls: int = 0
    waits_in: str | None = None
    # These two are known on CPU devices only, where a process that uses no time does no work.
    is_idle: bool = False
    is_in_program: bool = False


own = Progress()


def count_step(batch: object = "") -> None:
    """Call it just before starting a compiled program that every rank must run.

    `str(batch)` must be equal on all ranks, as that of a list of shapes is.
    """
    own.steps, own.batch = own.steps + 1, batch


@contextlib.contextmanager
def waiting_in(call: str) -> Iterator[None]:
    """Marks a wait for the other ranks. One in a side thread keeps no step from starting."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    own.calls, own.waits_in = own.calls + 1, call
    try:
        yield
    finally:
        own.waits_in = None


def diagnose(ranks: list[Progress]) -> Failure | None:
    """The rank that keeps the job from going on, if it stays as it is."""
    for rank, waiter in enumerate(ranks):
        if waiter.waits_in is None:
            continue
        elsewhere = {
            other: progress.waits_in
            for other, progress in enumerate(ranks)
            if progress.calls == waiter.calls and progress.waits_in not in (None, waiter.waits_in)
        }
        absent = [r for r, p in enumerate(ranks) if p.calls < waiter.calls or r in elsewhere]
        if ahead := [other for other in absent if ranks[other].steps > waiter.steps]:
            return stepped_too_little(rank, waiter.waits_in, waiter.steps, ahead)
        for other, call in elsewhere.items():
            if ranks[other].steps == waiter.steps:
                return _different_calls(rank, waiter.waits_in, other, str(call))
    return None


def diagnose_standstill(ranks: list[Progress]) -> Failure | None:
    """Likewise where no step was counted but no rank does any work. It takes longer to be sure."""
    stuck = [rank for rank, progress in enumerate(ranks) if progress.is_in_program]
    if not stuck or not all(p.is_idle and (p.waits_in or p.is_in_program) for p in ranks):
        return None
    for rank, progress in enumerate(ranks):
        if progress.waits_in and not progress.is_in_program:
            return _left_others(rank, progress.waits_in, stuck, "a compiled collective")
        if progress.steps == ranks[0].steps and progress.batch != ranks[0].batch:
            shapes = f"{progress.batch} at step {progress.steps}, and rank 0 {ranks[0].batch}"
            return Failure(rank, f"has the batch {shapes}. {_SAME_SHAPES}")
    return None


def stepped_too_little(rank: int, call: str, steps: int, ahead: list[int]) -> Failure:
    """`rank` made `call` after `steps` steps, and the ranks `ahead` began another."""
    return _left_others(rank, call, ahead, f"step {steps + 1}")


def _left_others(rank: int, call: str, others: list[int], place: str) -> Failure:
    act, fix = {
        END: (f"reached {END}", SAME_LENGTHS),
        _NEW_SHAPE: ("met a batch of a new shape", _SAME_SHAPES),
    }.get(call, (f"called {call}", f"{SAME_CALLS} {SAME_LENGTHS}"))
    return Failure(rank, f"{act} and left {name_ranks(others)} waiting in {place}. {fix}")


def _different_calls(rank: int, call: str, other: int, other_call: str) -> Failure:
    if other_call == END:
        rank, call, other, other_call = other, other_call, rank, call
    if call == END:
        cause = f"reached {END} and will never call {other_call}"
    else:
        cause = f"called {call} while rank {other} called {other_call}"
    return Failure(rank, f"{cause}. {SAME_CALLS} {SAME_LENGTHS}")


def main_frame() -> FrameType | None:
    """The innermost frame of the main thread."""
    return sys._current_frames().get(threading.main_thread().ident or 0)


def is_in_program() -> bool:
    """Whether this process has begun a compiled program and not ended it."""
    if jax_private.is_in_host_callback():
        return False
    for array in jax.live_arrays():
        with contextlib.suppress(RuntimeError):  # It was donated just now.
            if not array.is_ready():
                return True
    # A very small program runs inside the call that starts it, so it has no output yet.
    frame = main_frame()
    return frame is not None and (jax_private.runs_a_program(frame) or _calls_jitted(frame))


def _calls_jitted(frame: FrameType) -> bool:
    """Whether `frame` is in a call such as `step(...)`, which has no Python frame of its own."""
    done = [i for i in dis.get_instructions(frame.f_code) if i.offset <= frame.f_lasti]
    starts = [i.positions and (i.positions.lineno, i.positions.col_offset) for i in done]
    names = [i.argval for i, at in zip(done, starts, strict=True) if at == starts[-1]]
    scope = {**frame.f_globals, **frame.f_locals}
    return any(jax_private.is_jitted(scope.get(name)) for name in names if isinstance(name, str))
