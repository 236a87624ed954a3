"""What ended a job: told to the other ranks, and left in a file for the launcher."""

import contextlib
import dataclasses
import json
import os
from collections.abc import Iterable
from pathlib import Path

from gradreduce.cluster import _variables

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
