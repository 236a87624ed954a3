"""Runs the XLA kernel over equal tiles whose temporaries stay in a CPU's cache."""

import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpy.typing import NDArray

from gradreduce.image_losses.kernels import xla
from gradreduce.image_losses.kernels.formula import Job, Operands

_TILE_PIXELS = 72 * 1024
_MAX_COLUMNS = 512
_VOLUME_TILE = (16, 64, 128)


def sums_and_gradients(job: Job, operands: Operands) -> list[Array]:
    """The results that `Job` describes, for operands that lie on one device."""
    rank, margin = job.window.rank, job.window.margin
    batch, sides = operands.x.shape[:-rank], operands.x.shape[-rank:]
    tiling = Tiling.plan((math.prod(batch), *sides), margin) if operands.x.size else None
    if tiling is None or len(tiling.starts) == 1:
        return xla.sums_and_gradients(job, operands)

    def stacked(values: Array) -> Array:
        if math.prod(values.shape[:-rank]) > 1:
            values = jnp.broadcast_to(values, batch + values.shape[-rank:])
        return values.reshape(-1, *values.shape[-rank:])

    stacks = jax.tree.map(stacked, operands)

    def add_tile(wholes: list[Array], place: Array) -> tuple[list[Array], None]:
        start, repeats = list(place[0]), place[1]
        tile = jax.tree.map(lambda stack: tiling.cut(stack, start), stacks)
        tile = tile._replace(counted=tiling.without_repeats(tile.counted, repeats))
        parts = xla.sums_and_gradients(job, tile)
        return [tiling.add(w, part, start) for w, part in zip(wholes, parts, strict=True)], None

    # These vary over a mesh axis if either image does.
    zeros = jnp.zeros_like(operands.x + operands.y + operands.units.scale)
    columns = zeros[..., *[slice(1)] * (rank - 1), margin:]
    places = jnp.asarray(np.stack([tiling.starts, tiling.repeats], 1))
    empty = [stacked(columns)] * job.sums + [zeros] * len(job.signs)
    results = lax.scan(add_tile, empty, places)[0]
    return [sums.reshape(columns.shape) for sums in results[: job.sums]] + results[job.sums :]


@dataclasses.dataclass(frozen=True)
class Tiling:
    """Tiles of `shape` that cover the window's `positions` in a stack of planes or volumes.

    A tile reads `margin` more pixels than it has positions along each spatial axis. The last tile
    of an axis is moved back to fit, so it begins with a few `repeats`: positions that the tile
    before it has covered. `starts` and `repeats` have one row for each tile.
    """

    positions: tuple[int, ...]
    shape: tuple[int, ...]
    starts: NDArray[np.uint32]
    repeats: NDArray[np.uint32]

    @classmethod
    def plan(cls, pixels: tuple[int, ...], margin: int) -> Self:
        """Covers every position in a stack of shape `pixels`."""
        planes, sides = pixels[0], [side - margin for side in pixels[1:]]
        if len(sides) == 3:
            sizes = [
                _even_share(n, max(m, margin)) for n, m in zip(sides, _VOLUME_TILE, strict=True)
            ]
        else:
            least = 4 * margin + 1  # Smaller tiles would be mostly margin.
            width = _even_share(sides[1], max(_MAX_COLUMNS, least))
            height = _even_share(sides[0], max(_TILE_PIXELS // (width + margin) - margin, least))
            sizes = [height, width]
        count = _even_share(planes, max(_TILE_PIXELS // math.prod(n + margin for n in sizes), 1))
        shape, positions = (count, *sizes), (planes, *sides)
        grid = (range(0, length, step) for length, step in zip(positions, shape, strict=True))
        wanted = np.array(list(itertools.product(*grid)))
        starts = np.minimum(wanted, np.subtract(positions, shape))
        return cls(positions, shape, starts.astype(np.uint32), (wanted - starts).astype(np.uint32))

    def cut(self, stack: Array, start: Sequence[Array]) -> Array:
        """A tile's pixels, positions or columns: whichever `stack` has. Axes of 1 stay so."""
        sizes = [
            1 if length == 1 else size + length - positions
            for length, size, positions in zip(stack.shape, self.shape, self.positions, strict=True)
        ]
        return lax.dynamic_slice(stack, self._within(stack, start), sizes)

    def without_repeats(self, counted: Array | None, repeats: Array) -> Array | None:
        for axis in np.flatnonzero(self.repeats.any(0)).tolist():
            fresh = lax.broadcasted_iota(jnp.uint32, self.shape, axis) >= repeats[axis]
            counted = fresh if counted is None else counted & fresh
        return counted

    def add(self, whole: Array, part: Array, start: Sequence[Array]) -> Array:
        """Adds a tile's result, for each column or each pixel, to a whole that began as zeros.

        `whole` keeps its batch axes, so that XLA can build it in the caller's output buffer.
        """
        stack = whole.reshape(-1, *whole.shape[1 - part.ndim :])
        if self.starts[:, 1:].any() or self.repeats.any():
            part = part + self.cut(stack, start)
        return lax.dynamic_update_slice(stack, part, self._within(stack, start)).reshape(
            whole.shape
        )

    @staticmethod
    def _within(stack: Array, start: Sequence[Array]) -> list[Any]:
        return [np.uint32(0) if n == 1 else i for n, i in zip(stack.shape, start, strict=True)]


def _even_share(length: int, most: int) -> int:
    return math.ceil(length / math.ceil(length / most))
