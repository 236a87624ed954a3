"""Dissimilarity, 1 - SSIM, and its derivative at each position of the window.

With s = x + y and d = x - y, SSIM is (1 - light) * (1 - structure), where

    light     = 2 mean(d)^2 / (mean(s)^2 + mean(d)^2 + 2 c1)
    structure = 2 var(d)    / (var(s)    + var(d)    + 2 c2)

This takes four blurs instead of five, is symmetric to the bit, and is exact on equal images.
"""

import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from gradreduce.image_losses._conventions import Window

_SAMPLES_PER_SIDE = 4
_LARGEST_SAMPLE = 2.0**20
# Within these two bounds, no product or quotient in the kernel overflows.
_LARGEST_PIXEL = 2.0**50
_SMALLEST_CONSTANT = 2.0**-70
_SAFE_OFFSET = 1e30  # Taking this from any float32 cannot overflow.


class Units(NamedTuple):
    """What SSIM is computed in, so that float32 neither cancels nor overflows.

    For each plane, the kernels work on `(x - x_offset) * scale`, and likewise for y.
    Adding the centres to those gives back the scaled images. `c1` and `c2` are scaled too.
    """

    scale: Array
    x_offset: Array
    y_offset: Array
    x_centre: Array
    y_centre: Array
    c1: Array
    c2: Array

    def sum_and_difference(self, x: Array, y: Array) -> tuple[Array, Array]:
        """s and d, scaled and centred."""
        x, y = _convert(x, self.scale, self.x_offset), _convert(y, self.scale, self.y_offset)
        return x + y, x - y

    def take_offsets(self, x: Array, y: Array) -> tuple[Array, Array, "Units"]:
        """The images without their offsets, which pooling would round, and the units for them."""
        dx, dy = (jnp.clip(v, -_SAFE_OFFSET, _SAFE_OFFSET) for v in (self.x_offset, self.y_offset))
        rest = self._replace(x_offset=self.x_offset - dx, y_offset=self.y_offset - dy)
        return x - dx, y - dy, rest


def choose_units(x: Array, y: Array, max_val: float | Array, window: Window) -> Units:
    """Looks at a few pixels only: in exact arithmetic, any units give the same score."""
    (x_offset, x_peak), (y_offset, y_peak) = _survey(x), _survey(y)
    max_val = jnp.asarray(max_val, x.dtype)
    unit = jnp.maximum(max_val, jnp.maximum(x_peak, y_peak) / _LARGEST_SAMPLE)
    # A power of two scales without rounding, so equal pixels stay equal in fused arithmetic.
    scale = lax.reduce_precision(1 / unit, int(np.finfo(x.dtype).nexp), mantissa_bits=0)
    c1, c2 = (
        jnp.maximum(jnp.square(k * (max_val * scale)), _SMALLEST_CONSTANT)
        for k in (window.k1, window.k2)
    )
    return Units(scale, x_offset, y_offset, x_offset * scale, y_offset * scale, c1, c2)


def _survey(planes: Array) -> tuple[Array, Array]:
    """The offset that a grid of samples shares, which no outlier can inflate, and their peak."""
    down, across = (math.ceil(side / _SAMPLES_PER_SIDE) for side in planes.shape[-2:])
    samples = lax.stop_gradient(planes[..., ::down, ::across])
    samples = jnp.where(jnp.isfinite(samples), samples, 0)
    low, high = samples.min((-2, -1), keepdims=True), samples.max((-2, -1), keepdims=True)
    return jnp.clip(0, low, high), jnp.maximum(high, -low)


def _convert(pixels: Array, scale: Array, offset: Array) -> Array:
    bounded = jnp.clip(pixels * scale - offset * scale, -_LARGEST_PIXEL, _LARGEST_PIXEL)
    return bounded + 0 * pixels  # An infinite pixel must give NaN, not pass for a large one.


class Statistics(NamedTuple):
    """What each position of the window sees of s and d."""

    units: Units
    means: tuple[Array, ...]
    variances: tuple[Array, ...]


def dissimilarity(stats: Statistics, luminance: bool) -> Array:
    """1 - SSIM at each position; without `luminance`, 1 - its contrast and structure term."""
    structure, _ = _structure(stats)
    if not luminance:
        return structure
    light, _ = _light(stats)
    return light + structure - light * structure


def similarity(stats: Statistics, luminance: bool) -> Array:
    """1 - `dissimilarity`, computed so that it keeps its digits near 0."""
    of_s, of_d = stats.variances
    value = (of_s - of_d + 2 * stats.units.c2) * _structure(stats)[1]
    if not luminance:
        return value
    mean_s, mean_d = _uncentred_means(stats)
    return value * (((mean_s - mean_d) * (mean_s + mean_d) + 2 * stats.units.c1) * _light(stats)[1])


def slopes(stats: Statistics, luminance: bool, signs: tuple[int, ...]) -> list[Array]:
    """Half a position's derivative by one of its pixels, for each unit of that pixel's tap.

    It is `s * by_s + sign * d * by_d + offset`. Returns by_s, by_d and an offset for each sign.
    """
    structure, inverse = _structure(stats)
    by_s, by_d = -structure * inverse, (2 - structure) * inverse
    if luminance:
        light, inverse = _light(stats)
        by_s, by_d = (1 - light) * by_s, (1 - light) * by_d
    offset_s, offset_d = -by_s * stats.means[0], -by_d * stats.means[1]
    if luminance:
        mean_s, mean_d = _uncentred_means(stats)
        offset_s -= (1 - structure) * inverse * (light * mean_s)
        offset_d += (1 - structure) * inverse * ((2 - light) * mean_d)
    return [by_s, by_d, *(offset_s + sign * offset_d for sign in signs)]


def _uncentred_means(stats: Statistics) -> tuple[Array, Array]:
    x_centre, y_centre = stats.units.x_centre, stats.units.y_centre
    return stats.means[0] + (x_centre + y_centre), stats.means[1] + (x_centre - y_centre)


def _light(stats: Statistics) -> tuple[Array, Array]:
    mean_s, mean_d = _uncentred_means(stats)
    return _share(jnp.square(mean_s), jnp.square(mean_d), stats.units.c1)


def _structure(stats: Statistics) -> tuple[Array, Array]:
    of_s, of_d = stats.variances
    return _share(of_s, of_d, stats.units.c2)


def _share(of_s: Array, of_d: Array, constant: Array) -> tuple[Array, Array]:
    """The form that light and structure have in common, and the inverse of its denominator."""
    inverse = 1 / (of_s + of_d + 2 * constant)
    return 2 * of_d * inverse, inverse
