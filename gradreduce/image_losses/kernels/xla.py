"""SSIM and its gradient as array operations, on whole planes.

The window runs along one axis after the other as sums of shifted slices: plain float32 arithmetic
on every platform, where a convolution may be run at lower precision. Without a fence after each
pass, XLA would compute it again for each tap of the next, which is over ten times slower.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import jax
import jax.numpy as jnp
from jax import Array, lax

from gradreduce.core.backend import stored
from gradreduce.image_losses._conventions import Window
from gradreduce.image_losses.kernels import formula
from gradreduce.image_losses.kernels.formula import Job, Operands, Statistics

F = TypeVar("F", bound=Callable[..., Any])


def jit(*static: str) -> Callable[[F], F]:
    """`jax.jit` as a decorator that keeps a function's type."""
    return cast(Callable[[F], F], functools.partial(jax.jit, static_argnames=static))


def statistics(operands: Operands, window: Window) -> tuple[Statistics, tuple[Array, Array]]:
    """What each position of the window sees of s and d, and those two."""
    pixels = stored(operands.units.sum_and_difference(operands.x, operands.y), on="cpu")
    means, variances = zip(*(_local_moments(image, window) for image in pixels), strict=True)
    return Statistics(window, operands.units, means, variances, operands.lit), pixels


def sums_and_gradients(job: Job, operands: Operands) -> list[Array]:
    """The results that `Job` describes."""
    window, counted = job.window, operands.counted
    stats, pixels = statistics(operands, window)
    maps = formula.maps(stats, job)
    if counted is not None:
        maps = [jnp.where(counted, values, 0) for values in maps]
    maps = stored(maps)
    sums = [values.sum(window.axes[:-1], keepdims=True) for values in maps[: job.sums]]
    if not job.signs:
        return sums
    spread = [_spread(slope, window) for slope in maps[job.sums :]]
    return sums + formula.gradients(pixels, operands.units, spread, job.signs)


@jit()
def _local_moments(values: Array, window: Window) -> tuple[Array, Array]:
    variance: Any = None
    for axis in window.axes:
        shifts = _shifts(values, window.size, axis)
        # A CPU would copy a mean that is read before it is stored. A GPU makes both in one pass.
        values = stored(formula.weighted_sum(shifts, window.taps), on="cpu")
        between = formula.variance(shifts, values, window.taps)
        variance = between if variance is None else between + _blur(variance, window.taps, axis)
        values, variance = stored(values, on="accelerators"), stored(variance)
    return values, variance


@jit()
def _spread(values: Array, window: Window) -> Array:
    """The adjoint of a local mean: shares each position's value out among its pixels."""
    values = stored(_pad(values, window.margin, -1), on="cpu")
    for axis in window.axes[:0:-1]:
        values = stored(_pad(_blur(values, window.taps, axis), window.margin, axis - 1))
    return _blur(values, window.taps, window.axes[0])


def _blur(values: Array, taps: tuple[float, ...], axis: int) -> Array:
    return formula.weighted_sum(_shifts(values, len(taps), axis), taps)


def _pad(values: Array, margin: int, axis: int) -> Array:
    # On a CPU this copies whole rows, where lax.pad tests each pixel.
    shape = list(values.shape)
    shape[axis] = margin
    zeros = jnp.broadcast_to(jnp.zeros_like(lax.slice_in_dim(values, 0, 1, axis=axis)), shape)
    return jnp.concatenate([zeros, values, zeros], axis)


def _shifts(values: Array, count: int, axis: int) -> list[Array]:
    length = values.shape[axis] - count + 1
    return [lax.slice_in_dim(values, start, start + length, axis=axis) for start in range(count)]
