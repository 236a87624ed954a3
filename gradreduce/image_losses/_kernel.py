"""Dissimilarity, 1 - SSIM, of a stack of planes, and its gradient.

With s = x + y and d = x - y, SSIM is (1 - light) * (1 - structure), where

    light     = 2 mean(d)^2 / (mean(s)^2 + mean(d)^2 + 2 c1)
    structure = 2 var(d)    / (var(s)    + var(d)    + 2 c2)

This takes four blurs instead of five, is symmetric to the bit, and is exact on equal images.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from gradreduce.image_losses._blur import local_moments, spread
from gradreduce.image_losses._fences import Fence
from gradreduce.image_losses._frame import Frame
from gradreduce.image_losses._window import Window


class Statistics(NamedTuple):
    """s and d in a frame's units, and what each position of the window sees of them."""

    frame: Frame
    pixels: tuple[jax.Array, ...]
    means: tuple[jax.Array, ...]
    variances: tuple[jax.Array, ...]


def statistics(
    x: jax.Array, y: jax.Array, frame: Frame, window: Window, fence: Fence
) -> Statistics:
    """Runs the window over planes whose last two axes are rows and columns."""
    x, y = frame.convert(x, y)
    pixels = (x + y, x - y)
    means, variances = zip(*local_moments(pixels, window.taps, fence), strict=True)
    return Statistics(frame, pixels, means, variances)


def dissimilarity(stats: Statistics, luminance: bool) -> jax.Array:
    """1 - SSIM at each position; without `luminance`, 1 - its contrast and structure term."""
    structure, _ = _structure(stats)
    if not luminance:
        return structure
    light, _ = _light(stats)
    return light + structure - light * structure


def _similarity(stats: Statistics, luminance: bool) -> jax.Array:
    """1 - `dissimilarity`, computed so that it keeps its digits near 0."""
    of_s, of_d = stats.variances
    value = (of_s - of_d + 2 * stats.frame.c2) * _structure(stats)[1]
    if not luminance:
        return value
    mean_s, mean_d = _uncentred_means(stats)
    return value * (((mean_s - mean_d) * (mean_s + mean_d) + 2 * stats.frame.c1) * _light(stats)[1])


def sums_and_gradients(
    stats: Statistics,
    weights: jax.Array,
    window: Window,
    luminance: bool,
    signs: tuple[int, ...],
    fence: Fence,
) -> list[jax.Array]:
    """Each plane's weighted sums of dissimilarity and similarity, then gradients of the first.

    There is one for each of `signs`: 1 asks for the gradient with respect to x, and -1 to y.
    """

    def per_position() -> list[jax.Array]:
        slopes = _slopes(stats, luminance, signs) if signs else []
        maps = [dissimilarity(stats, luminance), _similarity(stats, luminance), *slopes]
        return [weights * values for values in maps]

    unlike, alike, *slopes = fence(per_position)
    sums = [unlike.sum((-2, -1)), alike.sum((-2, -1))]
    if not signs:
        return sums
    by_s, by_d, *offsets = spread(slopes, window.taps, fence)
    s, d = stats.pixels
    gradients = [
        2 * stats.frame.scale * (s * by_s + sign * d * by_d + offset)
        for sign, offset in zip(signs, offsets, strict=True)
    ]
    return sums + gradients


def _slopes(stats: Statistics, luminance: bool, signs: tuple[int, ...]) -> list[jax.Array]:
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


def _uncentred_means(stats: Statistics) -> tuple[jax.Array, jax.Array]:
    x_centre, y_centre = stats.frame.x_centre, stats.frame.y_centre
    return stats.means[0] + (x_centre + y_centre), stats.means[1] + (x_centre - y_centre)


def _light(stats: Statistics) -> tuple[jax.Array, jax.Array]:
    mean_s, mean_d = _uncentred_means(stats)
    return _share(jnp.square(mean_s), jnp.square(mean_d), stats.frame.c1)


def _structure(stats: Statistics) -> tuple[jax.Array, jax.Array]:
    of_s, of_d = stats.variances
    return _share(of_s, of_d, stats.frame.c2)


def _share(of_s: jax.Array, of_d: jax.Array, constant: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The form that light and structure have in common, and the inverse of its denominator."""
    inverse = 1 / (of_s + of_d + 2 * constant)
    return 2 * of_d * inverse, inverse
