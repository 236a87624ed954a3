"""The metrics as frozen, hashable objects that hold their options."""

import dataclasses
from collections.abc import Sequence

import jax
from jax import Array

from gradreduce.image_losses import _metrics
from gradreduce.image_losses._conventions import POWER_FACTORS, Checked, Window
from gradreduce.image_losses._inputs import Image, read_pair


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class PSNR(Checked):
    """Peak signal-to-noise ratio in decibels: `10 * log10(max_val ** 2 / mean squared error)`.

    Args:
        max_val: The range of the data, in the images' own units. None means 1 for floats and
            bools, 255 for uint8 and 65535 for uint16.
        data_format: "NCHW", "NHWC", "NHW", "CHW", "HWC" or "HW". None infers it where only one
            axis can hold the channels, of which there are then at most 4.
    """

    max_val: float | None = None
    data_format: str | None = dataclasses.field(default=None, kw_only=True)

    def __call__(self, img1: Image, img2: Image) -> Array:
        """A scalar for one image, or a score for each image of a batch. Equal images give inf."""
        return _metrics.psnr(img1, img2, **vars(self))

    def loss(self, img1: Image, img2: Image) -> Array:
        """Minus the mean PSNR. It levels off smoothly at -120, so equal images are safe."""
        return _metrics.psnr_loss(read_pair(img1, img2, self.max_val, self.data_format))


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class SSIM(Checked):
    """Structural similarity (Wang, Bovik, Sheikh and Simoncelli, 2004), from -1 to 1.

    The mean over every position where the window fits in the image, then over channels.

    Args:
        max_val: As for `PSNR`.
        filter_size: The side of the Gaussian window, in pixels.
        filter_sigma: The window's standard deviation, in pixels.
        k1: Stabilises the luminance term with `(k1 * max_val) ** 2`.
        k2: Stabilises the contrast and structure term with `(k2 * max_val) ** 2`.
        data_format: As for `PSNR`.
    """

    max_val: float | None = None
    filter_size: int = 11
    filter_sigma: float = 1.5
    k1: float = 0.01
    k2: float = 0.03
    data_format: str | None = dataclasses.field(default=None, kw_only=True)

    def __call__(self, img1: Image, img2: Image) -> Array:
        """A scalar for one image, or a score for each image of a batch."""
        return _metrics.ssim(img1, img2, **vars(self))

    def loss(self, img1: Image, img2: Image) -> Array:
        """One minus the mean SSIM."""
        pair = read_pair(img1, img2, self.max_val, self.data_format)
        return _metrics.ssim_loss(pair, _window(self))


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class MSSSIM(Checked):
    """Multi-scale structural similarity (Wang, Simoncelli and Bovik, 2003), from 0 to 1.

    For each channel, the product over levels of `max(score, 0) ** power_factor`; then the mean
    over channels. The score is SSIM at the last level and its contrast and structure term at
    the others. Each level halves the image, dropping an odd last row or column, so both sides
    must be at least `filter_size * 2 ** (len(power_factors) - 1)`: 176 by default.

    Args:
        power_factors: Each level's exponent, finest first. The rest are as for `SSIM`.
    """

    max_val: float | None = None
    power_factors: Sequence[float] = POWER_FACTORS
    filter_size: int = 11
    filter_sigma: float = 1.5
    k1: float = 0.01
    k2: float = 0.03
    data_format: str | None = dataclasses.field(default=None, kw_only=True)

    def __call__(self, img1: Image, img2: Image) -> Array:
        """A scalar for one image, or a score for each image of a batch."""
        return _metrics.ms_ssim(img1, img2, **vars(self))

    def loss(self, img1: Image, img2: Image) -> Array:
        """One minus the mean MS-SSIM, wherever every level scores at least 0.01.

        A level below that counts as 0.01 and adds its shortfall times its power factor, so
        unrelated images, whose MS-SSIM is 0 and flat, still have a gradient to follow.
        """
        pair = read_pair(img1, img2, self.max_val, self.data_format)
        return _metrics.ms_ssim_loss(pair, _window(self), tuple(self.power_factors))


def _window(cell: SSIM | MSSSIM) -> Window:
    return Window(cell.filter_size, cell.filter_sigma, cell.k1, cell.k2)
