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

from gradreduce.core.backend import cpu_fence
from gradreduce.image_losses.kernels import xla
from gradreduce.image_losses.kernels.formula import Units

_TILE_PIXELS = 72 * 1024
_MAX_COLUMNS = 512


def sums_and_gradients(job: xla.Job, x: Array, y: Array, units: Units, weight: Array) -> Any:
    """As `xla.sums_and_gradients`."""
    zeros = jnp.zeros_like(x + y)  # Sharded, or varying over a mesh axis, if either image is.
    tiling = Tiling.plan(x.shape, margin=job.window.filter_size - 1) if x.size else None
    if tiling is None or len(tiling.starts) == 1 or _may_be_sharded(zeros):
        return xla.sums_and_gradients(job, x, y, units, weight, cpu_fence())
    x, y, units = jax.tree.map(lambda v: v.reshape(-1, *v.shape[-2:]), (x, y, units))

    def add_tile(wholes: list[Array], tile: tuple[Array, Array]) -> tuple[list[Array], None]:
        start, repeats = list(tile[0]), tile[1]
        parts = xla.sums_and_gradients(
            job,
            tiling.cut(x, start),
            tiling.cut(y, start),
            Units(*(lax.dynamic_slice_in_dim(v, start[0], tiling.shape[0]) for v in units)),
            tiling.weights(weight, repeats),
            cpu_fence(always=start[0] < len(x)),
        )
        return [tiling.add(w, part, start) for w, part in zip(wholes, parts, strict=True)], None

    empty = [zeros[..., 0, 0]] * 2 + [zeros] * len(job.signs)
    return lax.scan(add_tile, empty, (jnp.asarray(tiling.starts), jnp.asarray(tiling.repeats)))[0]


def _may_be_sharded(values: Array) -> bool:
    """A loop over tiles would gather such an array onto every device."""
    mesh = jax.typeof(values).sharding.mesh
    return any(size > 1 for name, size in mesh.shape.items() if name not in mesh.manual_axes)


@dataclasses.dataclass(frozen=True)
class Tiling:
    """Tiles of window positions along planes, rows and columns.

    A tile reads `margin` more rows and columns of pixels than it has positions. The last tile
    of an axis is moved back to fit, so it begins with a few `repeats`: positions that the tile
    before it has covered. `starts` and `repeats` have one row for each tile.
    """

    shape: tuple[int, int, int]
    margin: int
    starts: NDArray[np.uint32]
    repeats: NDArray[np.uint32]

    @classmethod
    def plan(cls, pixels: tuple[int, ...], margin: int) -> Self:
        """Covers every position in an array of shape `pixels`."""
        planes, rows, columns = math.prod(pixels[:-2]), pixels[-2] - margin, pixels[-1] - margin
        least = 4 * margin + 1  # Smaller tiles would be mostly margin.
        width = _even_share(columns, max(_MAX_COLUMNS, least))
        height = _even_share(rows, max(_TILE_PIXELS // (width + margin) - margin, least))
        depth = _even_share(planes, max(_TILE_PIXELS // ((height + margin) * (width + margin)), 1))
        shape, lengths = (depth, height, width), (planes, rows, columns)
        grid = (range(0, length, step) for length, step in zip(lengths, shape, strict=True))
        wanted = np.array(list(itertools.product(*grid)))
        starts = np.minimum(wanted, np.subtract(lengths, shape))
        return cls(shape, margin, starts.astype(np.uint32), (wanted - starts).astype(np.uint32))

    def cut(self, stack: Array, start: Sequence[Array]) -> Array:
        """The pixels that a tile reads."""
        depth, height, width = self.shape
        return lax.dynamic_slice(stack, start, (depth, height + self.margin, width + self.margin))

    def weights(self, weight: Array, repeats: Array) -> Array:
        """`weight` at each of a tile's positions, and 0 at its repeats."""
        for axis in range(3):
            if self.repeats[:, axis].any():
                index = lax.broadcasted_iota(jnp.uint32, self.shape, axis)
                weight = jnp.where(index >= repeats[axis], weight, 0)
        return weight

    def add(self, whole: Array, part: Array, start: Sequence[Array]) -> Array:
        """Adds a tile's result, for each plane or each pixel, to a whole that began as zeros.

        `whole` keeps its batch axes, so that XLA can build it in the caller's output buffer.
        """
        stack = whole.reshape(-1, *whole.shape[whole.ndim - part.ndim + 1 :])
        start = start[: part.ndim]
        if self.starts[:, 1:].any() or self.repeats.any():
            part = part + lax.dynamic_slice(stack, start, part.shape)
        return lax.dynamic_update_slice(stack, part, start).reshape(whole.shape)


def _even_share(length: int, most: int) -> int:
    return math.ceil(length / math.ceil(length / most))
