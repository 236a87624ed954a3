"""SSIM of whole planes, with its derivative: tile by tile on a CPU, all at once elsewhere."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero

from gradreduce.core.backend import with_fences
from gradreduce.image_losses._conventions import Window
from gradreduce.image_losses.kernels import formula, tiles, xla
from gradreduce.image_losses.kernels.formula import Units


class Means(NamedTuple):
    """Two means for each plane that add up to 1. Float32 holds the smaller one more precisely."""

    dissimilarity: Array
    similarity: Array


def dissimilarity_map(x: Array, y: Array, units: Units, window: Window) -> Array:
    """1 - SSIM at each position of the window."""
    stats = with_fences(functools.partial(xla.statistics, x, y, units, window))
    return _not_negative(formula.dissimilarity(stats, True))


@functools.partial(jax.custom_jvp, nondiff_argnums=(3, 4))
def plane_means(x: Array, y: Array, units: Units, window: Window, luminance: bool) -> Means:
    """Each plane's mean SSIM; without `luminance`, its mean contrast and structure term."""
    return _run(xla.Job(window, luminance), x, y, units)[0]


def _plane_means_jvp(
    window: Window, luminance: bool, primals: tuple[Any, ...], tangents: tuple[Any, ...]
) -> tuple[Means, Means]:
    # A plane has one score, so its whole gradient can be taken while its statistics are in cache.
    # That gradient is all that reverse mode stores, and it serves forward mode too.
    by_sign = {1: tangents[0], -1: tangents[1]}
    signs = tuple(sign for sign in by_sign if not isinstance(by_sign[sign], SymbolicZero))
    means, gradients = _run(xla.Job(window, luminance, signs), *primals)
    changes = [(g * by_sign[sign]).sum((-2, -1)) for sign, g in zip(signs, gradients, strict=True)]
    change = sum(changes, jnp.zeros_like(means.dissimilarity))
    return means, Means(change, -change)


plane_means.defjvp(_plane_means_jvp, symbolic_zeros=True)


@xla.jit()
def _run(job: xla.Job, x: Array, y: Array, units: Units) -> tuple[Means, list[Array]]:
    """The means, and the gradient of the dissimilarity for each of the job's signs."""
    rows, columns = (side - job.window.filter_size + 1 for side in x.shape[-2:])
    operands = job, x, y, units, jnp.asarray(1 / (rows * columns), x.dtype)
    dissimilarity, similarity, *gradients = with_fences(
        functools.partial(xla.sums_and_gradients, *operands),
        on_cpu=functools.partial(tiles.sums_and_gradients, *operands),
    )
    return Means(_not_negative(dissimilarity), similarity), gradients


def _not_negative(values: Array) -> Array:
    """Rounding could take SSIM past 1 where y is -x, and both of its factors are -1."""
    return jnp.where(values < 0, 0, values)
