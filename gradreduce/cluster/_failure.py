"""What ended a job, and the words for it."""

import dataclasses
from collections.abc import Iterable

# How long ranks have after a failure to run their exit handlers and say where they were.
CLEANUP_SECONDS = 1.0
SAME_CALLS = "Every rank must make the same calls in the same order."


@dataclasses.dataclass(frozen=True)
class Failure:
    """The rank at fault, what it did ("raised ..."), and the exit status that the job takes."""

    rank: int
    cause: str
    status: int = 1
    is_unexplained: bool = False  # The rank vanished; only its launcher can know why.

    def __str__(self) -> str:
        return f"rank {self.rank} {self.cause}"


class OutOfStepError(RuntimeError):
    """Holds a `Failure`, whose rank may be another than the one that raises this."""


def name_ranks(ranks: Iterable[int]) -> str:
    """Words such as "rank 1" or "ranks 1, 2", cut short where there are many."""
    numbers = [str(rank) for rank in sorted(ranks)]
    more = f" and {len(numbers) - 16} more" if len(numbers) > 16 else ""
    return f"{'rank' if len(numbers) == 1 else 'ranks'} {', '.join(numbers[:16])}{more}"
