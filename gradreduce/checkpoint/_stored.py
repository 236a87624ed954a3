"""A stored checkpoint, whatever its format: named arrays that are read a box at a time."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from numpy.typing import NDArray

# The (start, stop) along each axis. A random key's words lie along further axes, always whole.
Box = tuple[tuple[int, int], ...]

PIECE_BYTES = 2**23  # the most that is read, written or merged at once


class Damaged(ValueError):
    """A checkpoint's files are not as they were written."""


class Entry(NamedTuple):
    """What is stored for one leaf."""

    dtype: str
    shape: tuple[int, ...]  # without a replica axis
    replicas: int | None  # how many held it, if the leaf had a replica axis
    per_replica: bool  # whether that axis is stored too

    @property
    def stored_shape(self) -> tuple[int, ...]:
        return (self.replicas or 0, *self.shape) if self.per_replica else self.shape


class Stored(ABC):
    entries: dict[str, Entry]  # by the leaf's path
    metadata: list[Any]  # by rank
    containers: dict[str, str]  # the kind of each node that the leaves' paths do not show
    identity: str  # tells this save from any other

    @abstractmethod
    def read(self, path: str, box: Box, out: NDArray[Any]) -> None:
        """Fills `out` with a box of the stored array, or raises `Damaged`."""

    @abstractmethod
    def verify(self, part: int = 0, parts: int = 1) -> None:
        """Reads one of `parts` shares of everything, and raises `Damaged` if it must."""

    def rename(self, sources: dict[str, str]) -> None:
        """From now on the paths are the keys of `sources`, and each reads what its value named."""
        self.entries = {path: self.entries[source] for path, source in sources.items()}

    def verify_lengths(self) -> None:
        """Looks for files that are missing or cut short, as cheaply as the format allows."""
        self.verify()


def whole(shape: Sequence[int]) -> Box:
    return tuple((0, length) for length in shape)


def box_of(index: Sequence[slice], shape: Sequence[int]) -> Box:
    return tuple(part.indices(length)[:2] for part, length in zip(index, shape, strict=False))


def shape_of(box: Box) -> tuple[int, ...]:
    return tuple(stop - start for start, stop in box)


def within(inner: Box, outer: Box) -> tuple[Any, ...]:
    """The index of `inner` in an array that holds `outer`. It gives a view, even of a scalar."""
    parts = zip(inner, outer, strict=True)
    return *(slice(start - origin, stop - origin) for (start, stop), (origin, _) in parts), ...


def cut(box: Box, item_bytes: int) -> Iterator[Box]:
    """Boxes of at most `PIECE_BYTES` that tile `box`. An empty one has none."""
    shape = shape_of(box)
    size = math.prod(shape) * item_bytes
    if size <= PIECE_BYTES:
        yield from [box] if size else []
        return
    axis = next(axis for axis, length in enumerate(shape) if length > 1)
    stride = max(1, PIECE_BYTES // (size // shape[axis]))
    for start in range(*box[axis], stride):
        span = start, min(start + stride, box[axis][1])
        yield from cut((*box[:axis], span, *box[axis + 1 :]), item_bytes)
