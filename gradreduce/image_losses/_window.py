"""The Gaussian window and the constants that go with it."""

import dataclasses

import numpy as np


@dataclasses.dataclass(frozen=True)
class Window:
    """What SSIM needs to know besides the images and their range."""

    size: int
    sigma: float
    k1: float
    k2: float

    @property
    def taps(self) -> tuple[float, ...]:
        """The weights along one axis. An even window is centred between two pixels."""
        squares = (np.arange(self.size) - (self.size - 1) / 2) ** 2
        weights = np.exp((squares.min() - squares) / self.sigma / self.sigma / 2)
        return tuple(float(weight) for weight in weights / weights.sum())

    def check_fits(self, height: int, width: int, levels: int = 1) -> None:
        """Refuses an image that is smaller than the window at the coarsest level."""
        side, shrink = min(height, width), 2 ** (levels - 1)
        if side >= self.size * shrink:
            return
        fixes = []
        if side >= shrink:
            fixes.append(f"filter_size={side // shrink} or less")
        fitting_levels = (side // self.size).bit_length()
        if fitting_levels:
            fixes.append(f"at most {fitting_levels} power_factors")
        if not fixes:
            fixes.append(f"filter_size={side} or less with a single entry in power_factors")
        pyramid = f" and {levels} power_factors" if levels > 1 else ""
        raise ValueError(
            f"Images of {height}x{width} pixels are too small: with filter_size={self.size}"
            f"{pyramid} each side must be at least {self.size * shrink}. "
            f"Use larger images, or {', or '.join(fixes)}."
        )
