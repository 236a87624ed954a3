"""The metrics as frozen, hashable objects that hold their options."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax

from gradreduce.image_losses import _options, _psnr, _ssim
from gradreduce.image_losses._images import Image, ImagePair, read_pair
from gradreduce.image_losses._window import Window

POWER_FACTORS = (0.0448, 0.2856, 0.3001, 0.2363, 0.1333)

_CHECKS: dict[str, Callable[[str, Any], object]] = {
    "max_val": _options.optional_positive_float,
    "power_factors": _options.exponents,
    "filter_size": _options.positive_int,
    "filter_sigma": _options.positive_float,
    "k1": _options.positive_float,
    "k2": _options.positive_float,
    "data_format": _options.data_format,
}


class _Cell:
    def __post_init__(self) -> None:
        for name, value in list(vars(self).items()):
            object.__setattr__(self, name, _CHECKS[name](name, value))


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class PSNR(_Cell):
    """Peak signal-to-noise ratio in decibels: `10 * log10(max_val ** 2 / mean squared error)`.

    Args:
        max_val: The range of the data, in the images' own units. None means 1 for floats and
            bools, 255 for uint8 and 65535 for uint16.
        data_format: "NCHW", "NHWC", "NHW", "CHW", "HWC" or "HW". None infers it where only one
            axis can hold the channels, of which there are then at most 4.
    """

    max_val: float | None = None
    data_format: str | None = dataclasses.field(default=None, kw_only=True)

    def __call__(self, img1: Image, img2: Image) -> jax.Array:
        """A scalar for one image, or a score for each image of a batch. Equal images give inf."""
        return _psnr.scores(_read(self, img1, img2))

    def loss(self, img1: Image, img2: Image) -> jax.Array:
        """Minus the mean PSNR. It levels off smoothly at -120, so equal images are safe."""
        return _psnr.loss(_read(self, img1, img2))


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class SSIM(_Cell):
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

    def __call__(self, img1: Image, img2: Image) -> jax.Array:
        """A scalar for one image, or a score for each image of a batch."""
        return _ssim.scores(_read(self, img1, img2), _window(self))

    def loss(self, img1: Image, img2: Image) -> jax.Array:
        """One minus the mean SSIM."""
        return _ssim.loss(_read(self, img1, img2), _window(self))


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class MSSSIM(_Cell):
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

    def __call__(self, img1: Image, img2: Image) -> jax.Array:
        """A scalar for one image, or a score for each image of a batch."""
        pair = _read(self, img1, img2)
        return _ssim.multiscale_scores(pair, _window(self), tuple(self.power_factors))

    def loss(self, img1: Image, img2: Image) -> jax.Array:
        """One minus the mean MS-SSIM, wherever every level scores at least 0.01.

        A level below that counts as 0.01 and adds its shortfall times its power factor, so
        unrelated images, whose MS-SSIM is 0 and flat, still have a gradient to follow.
        """
        pair = _read(self, img1, img2)
        return _ssim.multiscale_loss(pair, _window(self), tuple(self.power_factors))


def local_ssim(cell: SSIM, img1: Image, img2: Image) -> jax.Array:
    """The map whose mean is the cell's score."""
    return _ssim.local_scores(_read(cell, img1, img2), _window(cell))


def _read(cell: PSNR | SSIM | MSSSIM, img1: Image, img2: Image) -> ImagePair:
    return read_pair(img1, img2, cell.max_val, cell.data_format)


def _window(cell: SSIM | MSSSIM) -> Window:
    return Window(cell.filter_size, cell.filter_sigma, cell.k1, cell.k2)
