"""PSNR, SSIM and MS-SSIM as pure functions.

SSIM is averaged as 1 - SSIM, so equal images score exactly 1 and small losses keep their precision.
"""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax

from gradreduce.image_losses._conventions import POWER_FACTORS, Window, checked
from gradreduce.image_losses._inputs import Image, ImagePair, read_pair
from gradreduce.image_losses.kernels import Means, dissimilarity_map, plane_means
from gradreduce.image_losses.kernels.formula import choose_units
from gradreduce.image_losses.kernels.xla import jit

_IMAGE_AXES = (-3, -2, -1)
_DECIBELS_PER_LOG = 10 / math.log(10)
_LOSS_CEILING_DB = 120
# Below this, a level's power is too steep to train on, and at 0 it silences every other level.
_LOSS_FLOOR = 0.01


def psnr(
    img1: Image, img2: Image, *, max_val: float | None = None, data_format: str | None = None
) -> Array:
    """Peak signal-to-noise ratio in decibels, one score an image. `PSNR` explains the options."""
    return _psnr(read_pair(img1, img2, max_val, data_format))


def ssim(
    img1: Image,
    img2: Image,
    *,
    max_val: float | None = None,
    filter_size: int = 11,
    filter_sigma: float = 1.5,
    k1: float = 0.01,
    k2: float = 0.03,
    data_format: str | None = None,
) -> Array:
    """Structural similarity, one score an image. `SSIM` explains the options."""
    pair = read_pair(img1, img2, max_val, data_format)
    return _ssim(pair, Window(filter_size, filter_sigma, k1, k2))


def ms_ssim(
    img1: Image,
    img2: Image,
    *,
    max_val: float | None = None,
    power_factors: Sequence[float] = POWER_FACTORS,
    filter_size: int = 11,
    filter_sigma: float = 1.5,
    k1: float = 0.01,
    k2: float = 0.03,
    data_format: str | None = None,
) -> Array:
    """Multi-scale structural similarity, one score an image. `MSSSIM` explains the options."""
    pair = read_pair(img1, img2, max_val, data_format)
    window = Window(filter_size, filter_sigma, k1, k2)
    return _ms_ssim(pair, window, checked("power_factors", power_factors))


def ssim_map(
    img1: Image,
    img2: Image,
    *,
    max_val: float | None = None,
    filter_size: int = 11,
    filter_sigma: float = 1.5,
    k1: float = 0.01,
    k2: float = 0.03,
    data_format: str | None = None,
) -> Array:
    """SSIM at each position of the window, to show where two images differ.

    The map has the images' layout and channels, with `filter_size - 1` fewer rows and columns.
    Its mean over an image is `ssim`. `SSIM` explains the options.
    """
    pair = read_pair(img1, img2, max_val, data_format)
    return _ssim_map(pair, Window(filter_size, filter_sigma, k1, k2))


@jit()
def _psnr(pair: ImagePair) -> Array:
    """Decibels for each image; inf, with a zero gradient, where the images are equal."""
    x, y = pair.planes()
    # Halving and dividing by the largest error keep every square within floating-point range.
    half_error = x / 2 - y / 2
    largest = lax.stop_gradient(jnp.abs(half_error)).max(_IMAGE_AXES)
    unit = jnp.clip(largest, 1e-30, 1e30)
    mean_square = jnp.square(half_error / unit[..., None, None, None]).mean(_IMAGE_AXES)
    equal = mean_square == 0
    log_range = jnp.log(jnp.asarray(pair.max_val, x.dtype) / 2) - jnp.log(unit)
    decibels = _DECIBELS_PER_LOG * (2 * log_range - jnp.log(jnp.where(equal, 1, mean_square)))
    return jnp.where(equal, jnp.inf, decibels)


@jit()
def psnr_loss(pair: ImagePair) -> Array:
    """Minus the mean PSNR, with 1e-12 of `max_val ** 2` added to each mean squared error."""
    log_error = -_psnr(pair) / _DECIBELS_PER_LOG
    return (
        _DECIBELS_PER_LOG * jnp.logaddexp(log_error, -_LOSS_CEILING_DB / _DECIBELS_PER_LOG).mean()
    )


@jit()
def _ssim_map(pair: ImagePair, window: Window) -> Array:
    """SSIM at each position of the window, in the images' layout."""
    window.check_fits(*pair.size)
    x, y = pair.planes()
    units = choose_units(x, y, pair.max_val, window)
    return pair.in_own_layout(1 - dissimilarity_map(x, y, units, window))


@jit()
def _ssim(pair: ImagePair, window: Window) -> Array:
    """SSIM for each image."""
    return 1 - _levels(pair, window, 1)[0].dissimilarity.mean(-1)


@jit()
def ssim_loss(pair: ImagePair, window: Window) -> Array:
    """One minus the mean SSIM."""
    return _levels(pair, window, 1)[0].dissimilarity.mean()


@jit("powers")
def _ms_ssim(pair: ImagePair, window: Window, powers: tuple[float, ...]) -> Array:
    """MS-SSIM for each image."""
    log_product: Array | float = 0.0
    for power, level in zip(powers, _levels(pair, window, len(powers)), strict=True):
        if power:
            log_product += power * _log_score(level)
    return jnp.maximum(1 + jnp.expm1(log_product).mean(-1), 0)


@jit("powers")
def ms_ssim_loss(pair: ImagePair, window: Window, powers: tuple[float, ...]) -> Array:
    """One minus the mean MS-SSIM, continued linearly in each level that is below the floor."""
    levels = jnp.stack([level.dissimilarity for level in _levels(pair, window, len(powers))], -1)
    weights = jnp.asarray(powers, levels.dtype).reshape((1,) * (levels.ndim - 1) + (-1,))
    floored = jnp.minimum(levels, 1 - _LOSS_FLOOR)
    log_product = (weights * jnp.log1p(-floored)).sum(-1)
    shortfall = (weights * (levels - floored)).sum(-1)
    return (shortfall - jnp.expm1(log_product)).mean()


def _log_score(level: Means) -> Array:
    """The log of max(similarity, 0). A small power magnifies any error in a score near 0."""
    near_one, clipped = level.dissimilarity < 0.5, level.similarity <= 0
    from_above = jnp.log1p(-jnp.where(near_one, level.dissimilarity, 0))
    from_below = jnp.log(jnp.where(clipped, 1, level.similarity))
    return jnp.where(clipped, -jnp.inf, jnp.where(near_one, from_above, from_below))


def _levels(pair: ImagePair, window: Window, count: int) -> list[Means]:
    """Each channel's means, finest level first. Only the last level sees luminance."""
    window.check_fits(*pair.size, levels=count)
    x, y = pair.planes()
    units = choose_units(x, y, pair.max_val, window)
    levels = []
    for level in range(count - 1):
        levels.append(plane_means(x, y, units, window, False))
        if level == 0:
            x, y, units = units.take_offsets(x, y)
        x, y = _halve(x), _halve(y)
    return [*levels, plane_means(x, y, units, window, True)]


@jax.custom_jvp
def _halve(planes: Array) -> Array:
    """Averages 2x2 blocks, dropping an odd last row or column."""
    rows, columns = (side // 2 * 2 for side in planes.shape[-2:])
    a, b, c, d = (planes[..., i:rows:2, j:columns:2] / 4 for i in (0, 1) for j in (0, 1))
    return (a + b) + (c + d)


@_halve.defjvp
def _halve_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    # Strided slices are the fast way forward, but this form transposes to broadcasts.
    *batch, height, width = tangents[0].shape
    even = tangents[0][..., : height // 2 * 2, : width // 2 * 2]
    # One axis at a time, because explicit sharding follows no other reshape.
    narrow = even.reshape(*batch, height // 2 * 2, width // 2, 2).sum(-1)
    return _halve(*primals), narrow.reshape(*batch, height // 2, 2, width // 2).sum(-2) / 4
