"""Dissimilarity, 1 - SSIM, of image planes."""

import jax
import jax.numpy as jnp
from jax import lax

from gradreduce.image_losses._window import Window


def _blur(values: jax.Array, taps: list[float]) -> jax.Array:
    for axis in (-2, -1):
        length = values.shape[axis] - len(taps) + 1
        terms = [w * lax.slice_in_dim(values, k, k + length, axis=axis) for k, w in enumerate(taps)]
        values = lax.optimization_barrier(sum(terms[1:], terms[0]))
    return values


def dissimilarity_map(
    x: jax.Array, y: jax.Array, max_val: float | jax.Array, window: Window, luminance: bool = True
) -> jax.Array:
    """1 - SSIM at each position of the window."""
    means, variances = [], []
    for values in ((x + y) / max_val, (x - y) / max_val):
        centre = lax.stop_gradient(values).mean((-2, -1), keepdims=True)
        mean = _blur(values - centre, window.taps)
        variances.append(jnp.maximum(_blur((values - centre) ** 2, window.taps) - mean**2, 0))
        means.append(mean + centre)
    structure = 2 * variances[1] / (variances[0] + variances[1] + 2 * window.k2**2)
    if not luminance:
        return structure
    light = 2 * means[1] ** 2 / (means[0] ** 2 + means[1] ** 2 + 2 * window.k1**2)
    return light + structure - light * structure


def mean_dissimilarity(
    x: jax.Array, y: jax.Array, max_val: jax.Array, window: Window, luminance: bool
) -> jax.Array:
    """The mean of `dissimilarity_map` over each plane."""
    return dissimilarity_map(x, y, max_val, window, luminance).mean((-2, -1))
