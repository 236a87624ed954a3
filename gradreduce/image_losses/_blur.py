"""The window, run along one axis after the other as sums of shifted slices.

This is plain float32 arithmetic on every platform; a convolution may be run at lower precision.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

from gradreduce.image_losses._fences import Fence
from gradreduce.image_losses._jit import jit

_ROWS, _COLUMNS = -2, -1


def local_moments(
    images: Sequence[jax.Array], taps: tuple[float, ...], fence: Fence
) -> list[tuple[jax.Array, jax.Array]]:
    """Each image's mean and variance at every position where the window fits."""

    def across(means: jax.Array, variances: jax.Array) -> tuple[jax.Array, jax.Array]:
        # A window's variance is the variance of its columns' means plus their mean variance.
        mean, between = _moments(means, taps, _COLUMNS)
        return mean, between + _blur(variances, taps, _COLUMNS)

    columns = fence(lambda: [_moments(image, taps, _ROWS) for image in images])
    return fence(lambda: [across(*column) for column in columns])


def spread(maps: Sequence[jax.Array], taps: tuple[float, ...], fence: Fence) -> list[jax.Array]:
    """The adjoint of a local mean: shares each position's value out among its pixels."""
    margin = len(taps) - 1
    wide = [_pad(values, margin, _COLUMNS) for values in maps]
    tall = fence(lambda: [_pad(_blur(values, taps, _COLUMNS), margin, _ROWS) for values in wide])
    return [_blur(values, taps, _ROWS) for values in tall]


@jit("taps", "axis")
def _moments(values: jax.Array, taps: tuple[float, ...], axis: int) -> tuple[jax.Array, jax.Array]:
    # Deviations are squared about each run's own mean. The usual E[x^2] - E[x]^2 loses every
    # digit where an image is bright and flat.
    shifts = _shifts(values, len(taps), axis)
    mean = _weighted_sum(shifts, taps)
    return mean, _weighted_sum([lax.square(lax.sub(shift, mean)) for shift in shifts], taps)


@jit("taps", "axis")
def _blur(values: jax.Array, taps: tuple[float, ...], axis: int) -> jax.Array:
    return _weighted_sum(_shifts(values, len(taps), axis), taps)


def _pad(values: jax.Array, margin: int, axis: int) -> jax.Array:
    # On a CPU this copies whole rows, where lax.pad tests each pixel.
    shape = list(values.shape)
    shape[axis] = margin
    zeros = jnp.broadcast_to(jnp.zeros_like(values[..., :1, :1]), shape)
    return jnp.concatenate([zeros, values, zeros], axis)


def _shifts(values: jax.Array, count: int, axis: int) -> list[jax.Array]:
    length = values.shape[axis] - count + 1
    return [lax.slice_in_dim(values, start, start + length, axis=axis) for start in range(count)]


def _weighted_sum(terms: list[jax.Array], taps: tuple[float, ...]) -> jax.Array:
    # The taps are symmetric, so mirrored terms share a multiplication.
    half, has_middle = divmod(len(taps), 2)
    products = [taps[k] * lax.add(terms[k], terms[-1 - k]) for k in range(half)]
    if has_middle:
        products.append(taps[half] * terms[half])
    return sum(products[1:], products[0])
