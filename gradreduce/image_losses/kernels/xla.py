"""SSIM and its gradient as array operations, on whole planes.

The window runs along one axis after the other as sums of shifted slices: plain float32 arithmetic
on every platform, where a convolution may be run at lower precision. Without a fence after each
pass, XLA would compute it again for each tap of the next, which is over ten times slower.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import jax
import jax.numpy as jnp
from jax import Array, lax

from gradreduce.core.backend import Fence
from gradreduce.image_losses._conventions import Window
from gradreduce.image_losses.kernels import formula
from gradreduce.image_losses.kernels.formula import Statistics, Units

_ROWS, _COLUMNS = -2, -1
F = TypeVar("F", bound=Callable[..., Any])


def jit(*static: str) -> Callable[[F], F]:
    """`jax.jit` as a decorator that keeps a function's type."""
    return cast(Callable[[F], F], functools.partial(jax.jit, static_argnames=static))


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Job:
    """Each of `signs` asks for a gradient: 1 with respect to x, and -1 to y."""

    window: Window
    luminance: bool
    signs: tuple[int, ...] = ()


def statistics(x: Array, y: Array, units: Units, window: Window, fence: Fence) -> Statistics:
    """Runs the window over planes whose last two axes are rows and columns."""

    def across(means: Array, variances: Array) -> tuple[Array, Array]:
        # A window's variance is the variance of its columns' means plus their mean variance.
        mean, between = _moments(means, window.taps, _COLUMNS)
        return mean, between + _blur(variances, window.taps, _COLUMNS)

    pixels = units.sum_and_difference(x, y)
    columns = fence(lambda: [_moments(image, window.taps, _ROWS) for image in pixels])
    return Statistics(units, *zip(*fence(lambda: [across(*c) for c in columns]), strict=True))


def sums_and_gradients(
    job: Job, x: Array, y: Array, units: Units, weights: Array, fence: Fence
) -> list[Array]:
    """Each plane's weighted sums of dissimilarity and similarity, then gradients of the first."""
    stats, taps = statistics(x, y, units, job.window, fence), job.window.taps

    def per_position() -> list[Array]:
        maps = [term(stats, job.luminance) for term in (formula.dissimilarity, formula.similarity)]
        slopes = formula.slopes(stats, job.luminance, job.signs) if job.signs else []
        return [weights * values for values in maps + slopes]

    unlike, alike, *slopes = fence(per_position)
    sums = [unlike.sum((-2, -1)), alike.sum((-2, -1))]
    if not job.signs:
        return sums
    # The adjoint of a local mean shares each position's value out among its pixels.
    wide = [_pad(values, len(taps) - 1, _COLUMNS) for values in slopes]
    tall = fence(lambda: [_pad(_blur(v, taps, _COLUMNS), len(taps) - 1, _ROWS) for v in wide])
    by_s, by_d, *offsets = (_blur(values, taps, _ROWS) for values in tall)
    s, d = units.sum_and_difference(x, y)
    return sums + [
        2 * units.scale * (s * by_s + sign * d * by_d + offset)
        for sign, offset in zip(job.signs, offsets, strict=True)
    ]


@jit("taps", "axis")
def _moments(values: Array, taps: tuple[float, ...], axis: int) -> tuple[Array, Array]:
    # Deviations are squared about each run's own mean. The usual E[x^2] - E[x]^2 loses every
    # digit where an image is bright and flat.
    shifts = _shifts(values, len(taps), axis)
    mean = _weighted_sum(shifts, taps)
    return mean, _weighted_sum([lax.square(lax.sub(shift, mean)) for shift in shifts], taps)


@jit("taps", "axis")
def _blur(values: Array, taps: tuple[float, ...], axis: int) -> Array:
    return _weighted_sum(_shifts(values, len(taps), axis), taps)


def _pad(values: Array, margin: int, axis: int) -> Array:
    # On a CPU this copies whole rows, where lax.pad tests each pixel.
    shape = list(values.shape)
    shape[axis] = margin
    zeros = jnp.broadcast_to(jnp.zeros_like(values[..., :1, :1]), shape)
    return jnp.concatenate([zeros, values, zeros], axis)


def _shifts(values: Array, count: int, axis: int) -> list[Array]:
    length = values.shape[axis] - count + 1
    return [lax.slice_in_dim(values, start, start + length, axis=axis) for start in range(count)]


def _weighted_sum(terms: list[Array], taps: tuple[float, ...]) -> Array:
    # The taps are symmetric, so mirrored terms share a multiplication.
    half, has_middle = divmod(len(taps), 2)
    products = [taps[k] * lax.add(terms[k], terms[-1 - k]) for k in range(half)]
    if has_middle:
        products.append(taps[half] * terms[half])
    return sum(products[1:], products[0])
