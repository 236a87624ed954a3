"""PSNR and SSIM of one pair of images, without compiling for their size.

Each new shape costs `psnr` and `ssim` about a second of compiling, and JAX keeps every program in
memory. So the images are cut into square patches of a fixed size, and a mask hides the unused part
of a patch. Both scores come from means, which can be put together from those of the patches.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from gradreduce.image_losses._cells import SSIM
from gradreduce.image_losses._conventions import Window, choose_window
from gradreduce.image_losses._inputs import read_pair
from gradreduce.image_losses._metrics import psnr, ssim

# Thumbnails get the small patch, which has a sixteenth of the large one's pixels to work on.
_SMALL_PATCH, _LARGE_PATCH = 64, 256


def psnr_and_ssim(
    img1: NDArray[Any],
    img2: NDArray[Any],
    max_val: float | None,
    color: str | None,
    crop: int,
    convention: str | None,
) -> tuple[float, float]:
    """What `psnr` and `ssim` give for two HW or HWC images, to rounding."""
    pair = read_pair(img1, img2, None, max_val, None, "HWC", color, crop, convention)
    cell = SSIM(convention=convention)
    window = choose_window(2, cell.filter_size, cell.filter_sigma, cell.k1, cell.k2, convention)
    inner = slice(crop, -crop or None)
    images = [np.atleast_3d(image)[inner, inner] for image in (pair.img1, pair.img2)]
    height, width = images[0].shape[:2]
    if min(height, width) < window.size:
        raise ValueError(
            f"SSIM needs {window.size}x{window.size} pixels, and only {width}x{height} are there "
            f"to score. {'Crop less, or use' if crop else 'Use'} larger images."
        )
    options = {"max_val": pair.max_val, "color": color, "convention": convention}
    patch = _SMALL_PATCH if max(height, width) < _SMALL_PATCH else _LARGE_PATCH
    return _psnr(images, patch, options), _ssim(images, patch, window, options)


def _psnr(images: Sequence[NDArray[Any]], patch: int, options: dict[str, Any]) -> float:
    # Decibels cannot be averaged, so each patch's are turned back into its mean squared error.
    errors, pixels = [], []
    for top, left, height, width in _regions(images[0].shape[:2], patch):
        valid = np.zeros((patch, patch), bool)
        valid[:height, :width] = True
        errors.append(10 ** (-_score_patch(psnr, images, top, left, valid, options) / 10))
        pixels.append(height * width)
    error = np.average(errors, weights=pixels)
    return math.inf if error == 0 else 10 * math.log10(1 / error)


def _ssim(
    images: Sequence[NDArray[Any]], patch: int, window: Window, options: dict[str, Any]
) -> float:
    """Patches overlap by the window's margin, so each position of the window lies in just one.

    The "matlab" convention first averages blocks of pixels, and all lengths here count blocks.
    It takes a block's side from the image's size, and picks the same for a patch of 256 blocks.
    It also mirrors an image's edge to fill the first block, which would be wrong for a patch from
    the middle. So the whole image gets a mirrored border of one block, and each patch starts one
    block early. Masking its first row and column of pixels leaves that block out of every window.
    """
    sides = images[0].shape[:2]
    block = window.first_pooling(sides)
    bordered = [np.pad(image, [(block, block)] * 2 + [(0, 0)], "symmetric") for image in images]
    positions = [math.ceil(side / block) - window.margin for side in sides]
    extra = 1 + window.margin  # the blocks of a patch at which no window is scored
    scores, windows = [], []
    for top, left, height, width in _regions(positions, patch - extra):
        valid = np.zeros((patch * block, patch * block), bool)
        valid[1 : (height + extra) * block, 1 : (width + extra) * block] = True
        scores.append(_score_patch(ssim, bordered, top * block, left * block, valid, options))
        windows.append(height * width)
    return float(np.average(scores, weights=windows))


def _regions(sides: Sequence[int], step: int) -> Iterator[tuple[int, int, int, int]]:
    """The top, left, height and width of regions that cover `sides`, none larger than `step`."""
    for top, left in itertools.product(*(range(0, side, step) for side in sides)):
        yield top, left, min(step, sides[0] - top), min(step, sides[1] - left)


def _score_patch(
    metric: Callable[..., jax.Array],
    images: Sequence[NDArray[Any]],
    top: int,
    left: int,
    valid: NDArray[np.bool_],
    options: dict[str, Any],
) -> float:
    """Scores the patch that has the size of `valid`, with zeros where the images end."""
    patches = np.zeros((2, *valid.shape, images[0].shape[2]), images[0].dtype)
    for patch, image in zip(patches, images, strict=True):
        part = image[top : top + len(valid), left : left + len(valid)]
        patch[: part.shape[0], : part.shape[1]] = part
    # With a JAX array for a mask, the metric does not check the range of each patch again.
    return float(metric(*patches, mask=jax.device_put(valid), data_format="HWC", **options))
