"""One-dimensional passes of the window, as sums of shifted slices.

These are plain float32 arithmetic on every platform; a convolution may be run at lower precision.
"""

from collections.abc import Sequence

import jax
from jax import lax


def blur(values: jax.Array, taps: Sequence[float], axis: int) -> jax.Array:
    """The weighted mean at each position where the taps fit."""
    return _weighted_sum(_shifts(values, len(taps), axis), taps)


def moments(
    means: jax.Array, variances: jax.Array | None, taps: Sequence[float], axis: int
) -> tuple[jax.Array, jax.Array]:
    """The mean and variance of a run of pixels, or of a run of groups that have `variances`.

    Deviations are squared about each run's own mean. The usual `E[x^2] - E[x]^2` loses every
    digit where an image is bright and flat.
    """
    shifts = _shifts(means, len(taps), axis)
    mean = _weighted_sum(shifts, taps)
    spread = _weighted_sum([lax.square(lax.sub(shift, mean)) for shift in shifts], taps)
    return mean, spread if variances is None else spread + blur(variances, taps, axis)


def _shifts(values: jax.Array, count: int, axis: int) -> list[jax.Array]:
    length = values.shape[axis] - count + 1
    return [lax.slice_in_dim(values, start, start + length, axis=axis) for start in range(count)]


def _weighted_sum(terms: list[jax.Array], taps: Sequence[float]) -> jax.Array:
    # The taps are symmetric, so mirrored terms share a multiplication.
    half, has_middle = divmod(len(taps), 2)
    products = [taps[k] * lax.add(terms[k], terms[-1 - k]) for k in range(half)]
    if has_middle:
        products.append(taps[half] * terms[half])
    return sum(products[1:], products[0])
