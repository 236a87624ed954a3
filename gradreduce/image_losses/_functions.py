"""The metrics as functions: two images, then the cells' options by keyword."""

from collections.abc import Sequence

import jax

from gradreduce.image_losses._cells import MSSSIM, POWER_FACTORS, PSNR, SSIM, local_ssim
from gradreduce.image_losses._images import Image


def psnr(
    img1: Image, img2: Image, *, max_val: float | None = None, data_format: str | None = None
) -> jax.Array:
    """Peak signal-to-noise ratio in decibels, one score an image. `PSNR` explains the options."""
    return PSNR(max_val, data_format=data_format)(img1, img2)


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
) -> jax.Array:
    """Structural similarity, one score an image. `SSIM` explains the options."""
    return SSIM(max_val, filter_size, filter_sigma, k1, k2, data_format=data_format)(img1, img2)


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
) -> jax.Array:
    """Multi-scale structural similarity, one score an image. `MSSSIM` explains the options."""
    cell = MSSSIM(
        max_val, power_factors, filter_size, filter_sigma, k1, k2, data_format=data_format
    )
    return cell(img1, img2)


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
) -> jax.Array:
    """SSIM at each position of the window, to show where two images differ.

    The map has the images' layout and channels, with `filter_size - 1` fewer rows and columns.
    Its mean over an image is `ssim`. `SSIM` explains the options.
    """
    cell = SSIM(max_val, filter_size, filter_sigma, k1, k2, data_format=data_format)
    return local_ssim(cell, img1, img2)
