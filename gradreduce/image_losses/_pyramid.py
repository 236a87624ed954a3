"""The levels that SSIM and MS-SSIM score: the images, and smaller copies of them."""

import dataclasses
import functools
import itertools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from gradreduce.core.backend import stored
from gradreduce.image_losses._conventions import Window
from gradreduce.image_losses._inputs import ImagePair
from gradreduce.image_losses.kernels import Level, Means, level_means
from gradreduce.image_losses.kernels.formula import Job, Units, choose_units, convert
from gradreduce.image_losses.kernels.xla import jit


def single_level(pair: ImagePair, window: Window) -> tuple[Level, Units]:
    """What SSIM scores."""
    level, units = _finest(pair, window)
    if (factor := window.first_pooling(_sides(level, window))) > 1:
        level, units = _shrink(level, units, window, factor)
    window.check_fits(_sides(level, window))
    return level, units


def pyramid_means(pair: ImagePair, window: Window, count: int, sums: int) -> Means:
    """Each channel's means at `count` levels, finest first. Only the last one sees luminance.

    `sums` is as for `Job`: 2 keeps the digits of a similarity near 0.
    """
    level, units = _finest(pair, window)
    window.check_fits(_sides(level, window), count)
    finest = level_means(Job(window, count == 1, sums), [level], units)
    if count == 1:
        return finest
    levels = []
    for _ in range(count - 1):
        level, units = _shrink(level, units, window, 2)
        levels.append(level)
    coarser = level_means(Job(window, True, sums), levels, units)
    return Means(*(jnp.concatenate(both, -1) for both in zip(finest, coarser, strict=True)))


def _finest(pair: ImagePair, window: Window) -> tuple[Level, Units]:
    x, y, valid, max_val = pair.planes()
    return Level(x, y, valid), choose_units(x, y, valid, max_val, window)


def _sides(level: Level, window: Window) -> tuple[int, ...]:
    return level.x.shape[-window.rank :]


def _shrink(level: Level, units: Units, window: Window, factor: int) -> tuple[Level, Units]:
    """Averages blocks of pixels. A block is valid if all of them are.

    The pixels are first converted to `units`, in which a sum neither rounds an offset's digits
    away nor overflows, in whatever order a compiler puts it.
    """
    x, y, valid = jax.tree.map(lambda values: _whole_blocks(values, window, factor), level)
    x, y = (
        _pool(values, None if units.are_converted else (units.scale, offset), window.axes, factor)
        for values, offset in ((x, units.x_offset), (y, units.y_offset))
    )
    if valid is not None:
        valid = _reduce_blocks(valid, jnp.all, window.axes, factor)
    return Level(x, y, valid), dataclasses.replace(units, are_converted=True)


def _whole_blocks(values: Array, window: Window, factor: int) -> Array:
    sides = values.shape[-window.rank :]
    if window.keeps_edges:
        # MATLAB's imfilter centres the first block on the first pixel, or just after it.
        before, sides = (factor - 1) // 2, tuple(side + factor - 1 for side in sides)
        widths = [(0, 0)] * (values.ndim - window.rank)
        for side, axis in zip(sides, window.axes, strict=True):
            widths.append((before, max(side // factor * factor - before - values.shape[axis], 0)))
        values = jnp.pad(values, widths, "symmetric")
    return values[..., *(slice(side // factor * factor) for side in sides)]


@functools.partial(jax.custom_jvp, nondiff_argnums=(2, 3))
@jit("axes", "factor")
def _pool(
    values: Array, conversion: tuple[Array, Array] | None, axes: tuple[int, ...], factor: int
) -> Array:
    """The mean of each block, after `conversion` by a scale and an offset."""

    def converted(pixels: Array) -> Array:
        return pixels if conversion is None else convert(pixels, *conversion)

    if factor > 2:
        return _reduce_blocks(converted(values), jnp.mean, axes, factor)
    corners = itertools.product((slice(0, None, 2), slice(1, None, 2)), repeat=len(axes))
    parts = [converted(values[..., *corner]) for corner in corners]
    while len(parts) > 1:
        parts = [a + b for a, b in zip(parts[::2], parts[1::2], strict=True)]
    return stored(parts[0] / 2.0 ** len(axes))


@_pool.defjvp
def _pool_jvp(
    axes: tuple[int, ...], factor: int, primals: tuple[Any, ...], tangents: tuple[Any, ...]
) -> tuple[Array, Array]:
    # Strided slices are the fast way forward, but this form transposes to broadcasts.
    values, conversion = primals
    change = _reduce_blocks(tangents[0], jnp.mean, axes, factor)
    pooled = _pool(values, conversion, axes, factor)
    return pooled, change if conversion is None else change * conversion[0]


def _reduce_blocks(values: Array, reduce: Any, axes: tuple[int, ...], factor: int) -> Array:
    # One axis at a time, because explicit sharding follows no other reshape.
    for axis in reversed(axes):
        before, (side, *after) = values.shape[:axis], values.shape[axis:]
        values = reduce(values.reshape(*before, side // factor, factor, *after), axis)
    return values
