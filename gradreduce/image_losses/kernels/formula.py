"""Dissimilarity, 1 - SSIM, and its derivative at each position of the window.

With s = x + y and d = x - y, SSIM is (1 - light) * (1 - structure), where

    light     = 2 mean(d)^2 / (mean(s)^2 + mean(d)^2 + 2 c1)
    structure = 2 var(d)    / (var(s)    + var(d)    + 2 c2)

This takes four blurs instead of five, is symmetric to the bit, and is exact on equal images.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from gradreduce.image_losses._conventions import Window

_SAMPLES_PER_SIDE = 4
_LARGEST_SAMPLE = 2.0**20
# Within these two bounds, no product or quotient in the kernel overflows.
_LARGEST_PIXEL = 2.0**50
_SMALLEST_CONSTANT = 2.0**-70


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Units:
    """What SSIM is computed in, so that float32 neither cancels nor overflows.

    For each plane, the kernels work on `(x - x_offset) * scale`, and likewise for y. If the images
    `are_converted`, that is what they hold already.
    """

    scale: Array
    x_offset: Array
    y_offset: Array
    max_val: Array
    are_converted: bool = dataclasses.field(default=False, metadata={"static": True})

    def sum_and_difference(self, x: Array, y: Array) -> tuple[Array, Array]:
        """s and d, scaled and centred."""
        if not self.are_converted:
            x, y = convert(x, self.scale, self.x_offset), convert(y, self.scale, self.y_offset)
        return x + y, x - y

    def centres(self) -> tuple[Array, Array]:
        """What centring took from s and d."""
        x_centre, y_centre = self.x_offset * self.scale, self.y_offset * self.scale
        return x_centre + y_centre, x_centre - y_centre

    def constant(self, k: float) -> Array:
        """Twice c1 or c2, scaled."""
        root = k * (self.max_val * self.scale)
        return 2 * jnp.maximum(root * root, _SMALLEST_CONSTANT)


def choose_units(x: Array, y: Array, valid: Array | None, max_val: Array, window: Window) -> Units:
    """In exact arithmetic any units give the same score, so a few pixels are enough to look at."""
    (x_offset, x_peak), (y_offset, y_peak) = (_survey(v, valid, window.axes) for v in (x, y))
    max_val = max_val.reshape((1,) * x.ndim)
    unit = jnp.maximum(max_val, jnp.maximum(x_peak, y_peak) / _LARGEST_SAMPLE)
    return Units(_inverse_power_of_two(unit), x_offset, y_offset, max_val)


def _inverse_power_of_two(unit: Array) -> Array:
    """Within a factor of 2 of 1 / unit, but never so near 0 that a device would flush it.

    A power of two scales without rounding, so equal pixels stay equal in fused arithmetic.
    """
    info = np.finfo(unit.dtype)
    exponent = lax.bitcast_convert_type(unit, f"int{info.bits}") >> info.nmant
    twice_bias = 2 * (info.maxexp - 1)
    inverse = jnp.clip(twice_bias - exponent, 8, twice_bias - 8) << info.nmant
    return lax.bitcast_convert_type(inverse, unit.dtype)


def _survey(planes: Array, valid: Array | None, axes: tuple[int, ...]) -> tuple[Array, Array]:
    """The offset that the samples share, which no outlier can inflate, and their peak."""
    samples = lax.stop_gradient(planes)
    if valid is None:  # A grid could miss every valid pixel.
        steps = (math.ceil(planes.shape[axis] / _SAMPLES_PER_SIDE) for axis in axes)
        samples = samples[..., *(slice(None, None, step) for step in steps)]
    seen = jnp.isfinite(samples) if valid is None else jnp.isfinite(samples) & valid
    low = jnp.where(seen, samples, jnp.inf).min(axes, keepdims=True)
    high = jnp.where(seen, samples, -jnp.inf).max(axes, keepdims=True)
    return jnp.where(low <= high, jnp.clip(0, low, high), 0), jnp.maximum(high, -low)


@jax.jit
def convert(pixels: Array, scale: Array, offset: Array) -> Array:
    bounded = jnp.clip(pixels * scale - offset * scale, -_LARGEST_PIXEL, _LARGEST_PIXEL)
    return bounded + 0 * pixels  # An infinite pixel must give NaN, not pass for a large one.


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Job:
    """What a kernel is to compute. Without `luminance`, SSIM is its contrast and structure term.

    A kernel returns the dissimilarity and, if `sums` is 2, the similarity, each summed down every
    column of positions. Gradients of the total dissimilarity follow, one for each of `signs`:
    1 asks for that by x, and -1 for that by y.
    """

    window: Window
    luminance: bool
    sums: int = 1
    signs: tuple[int, ...] = ()


class Operands(NamedTuple):
    """A kernel's arrays. They have the same axes, of which any may be 1 long except in x and y.

    `counted` is true at the positions that go into the sums, and `lit` in the columns where
    luminance does. None stands for all of them.
    """

    x: Array
    y: Array
    units: Units
    counted: Array | None = None
    lit: Array | None = None


class Statistics(NamedTuple):
    """What each position of the window sees of s and d."""

    window: Window
    units: Units
    means: tuple[Array, ...]
    variances: tuple[Array, ...]
    lit: Array | None


def weighted_sum(terms: Sequence[Array], taps: tuple[float, ...]) -> Array:
    # The taps are symmetric, so mirrored terms share a multiplication.
    half, has_middle = divmod(len(taps), 2)
    folded = [lax.add(terms[k], terms[-1 - k]) for k in range(half)] + [terms[half]] * has_middle
    weights = np.array(taps, terms[0].dtype)
    return functools.reduce(lax.add, map(lax.mul, weights, folded))


def variance(terms: Sequence[Array], mean: Array, taps: tuple[float, ...]) -> Array:
    """Of a run of pixels. A window's is that of its runs' means plus their mean variance."""
    # The usual E[x^2] - E[x]^2 loses every digit where an image is bright and flat.
    return weighted_sum([lax.square(lax.sub(term, mean)) for term in terms], taps)


def maps(stats: Statistics, job: Job) -> list[Array]:
    """What the job sums, and then the slopes that its gradients are made of."""
    summed = [term(stats, job.luminance) for term in (dissimilarity, _similarity)[: job.sums]]
    return summed + (_slopes(stats, job.luminance, job.signs) if job.signs else [])


def dissimilarity(stats: Statistics, luminance: bool) -> Array:
    """1 - SSIM at each position; without `luminance`, 1 - its contrast and structure term."""
    structure, _ = _structure(stats)
    if not luminance:
        return structure
    light, _ = _light(stats)
    return light + structure - light * structure


def _similarity(stats: Statistics, luminance: bool) -> Array:
    """1 - `dissimilarity`, computed so that it keeps its digits near 0."""
    (of_s, of_d), (c1, c2) = stats.variances, map(stats.units.constant, stats.window.constants)
    value = (of_s - of_d + c2) / _structure_divisor(stats)
    if not luminance:
        return value
    mean_s, mean_d, divisor = _light_terms(stats)
    return value * _where_lit(stats, ((mean_s - mean_d) * (mean_s + mean_d) + c1) / divisor, 1)


def _slopes(stats: Statistics, luminance: bool, signs: tuple[int, ...]) -> list[Array]:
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
        mean_s, mean_d, _ = _light_terms(stats)
        offset_s -= (1 - structure) * inverse * (light * mean_s)
        offset_d += (1 - structure) * inverse * ((2 - light) * mean_d)
    return [by_s, by_d, *(offset_s + sign * offset_d for sign in signs)]


def gradients(
    pixels: Sequence[Array], units: Units, spread: Sequence[Array], signs: tuple[int, ...]
) -> list[Array]:
    """The gradient for each sign, from s, d and slopes that have been shared out among them."""
    (s, d), (by_s, by_d, *offsets) = pixels, spread
    factor = 2 if units.are_converted else 2 * units.scale
    return [
        factor * (s * by_s + sign * d * by_d + offset)
        for sign, offset in zip(signs, offsets, strict=True)
    ]


def _structure(stats: Statistics) -> tuple[Array, Array]:
    """Structure, and the inverse of its divisor."""
    inverse = 1 / _structure_divisor(stats)
    return 2 * stats.variances[1] * inverse, inverse


def _structure_divisor(stats: Statistics) -> Array:
    return stats.variances[0] + stats.variances[1] + stats.units.constant(stats.window.constants[1])


def _light(stats: Statistics) -> tuple[Array, Array]:
    """Light, and the inverse of its divisor."""
    _, mean_d, divisor = _light_terms(stats)
    inverse = _where_lit(stats, 1 / divisor, 0)
    return 2 * mean_d * mean_d * inverse, inverse


def _light_terms(stats: Statistics) -> tuple[Array, Array, Array]:
    """The means of s and d, no longer centred, and the divisor of light."""
    mean_s, mean_d = map(jnp.add, stats.means, stats.units.centres())
    c1 = stats.units.constant(stats.window.constants[0])
    return mean_s, mean_d, mean_s * mean_s + mean_d * mean_d + c1


def _where_lit(stats: Statistics, values: Array, elsewhere: float) -> Array:
    return values if stats.lit is None else jnp.where(stats.lit, values, elsewhere)
