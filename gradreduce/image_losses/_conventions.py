"""Where the published tools differ: the window, the way to shrink an image, and its colours."""

import dataclasses
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gradreduce.image_losses._options import checked


class _Default(int):
    """Tells a default that a convention may replace from the same number given on purpose."""


FILTER_SIZE, FILTER_SIGMA = _Default(11), 1.5
POWER_FACTORS = (0.0448, 0.2856, 0.3001, 0.2363, 0.1333)

# The weights of red, green and blue, and the value of black as a share of the range.
_COLOURS = {
    "y": ((65.481 / 255, 128.553 / 255, 24.966 / 255), 16 / 255),
    "gray": ((0.298936021293775, 0.587043074451121, 0.114020904255103), 0.0),
}


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Window:
    """What SSIM needs to know besides the images and their range. It spans `rank` axes."""

    rank: int
    size: int
    sigma: float
    k1: float
    k2: float
    convention: str | None
    implementation: str

    @property
    def axes(self) -> tuple[int, ...]:
        return tuple(range(-self.rank, 0))

    @property
    def margin(self) -> int:
        """How many more pixels than positions of the window an axis has."""
        return self.size - 1

    @property
    def taps(self) -> tuple[float, ...]:
        """The weights along one axis. An even window is centred between two pixels."""
        if self.convention == "skimage":
            return (1 / self.size,) * self.size
        squares = (np.arange(self.size) - self.margin / 2) ** 2
        weights = np.exp((squares.min() - squares) / self.sigma / self.sigma / 2)
        return tuple(float(weight) for weight in weights / weights.sum())

    @property
    def constants(self) -> tuple[float, float]:
        """k1 and k2. Sample variances are n / (n - 1) times ours, which is as if c2 were less."""
        if self.convention == "skimage":
            return self.k1, self.k2 * math.sqrt(1 - self.size**-self.rank)
        return self.k1, self.k2

    @property
    def keeps_edges(self) -> bool:
        """Whether pooling mirrors the last lines to fill a block, rather than dropping them."""
        return self.convention is not None

    def first_pooling(self, sides: Sequence[int]) -> int:
        """The factor by which Wang's ssim.m shrinks an image. MATLAB rounds a half upwards."""
        if self.convention != "matlab":
            return 1
        if self.rank == 3:
            raise ValueError(
                "convention='matlab' is Wang's ssim.m, which does not score volumes. Leave it out."
            )
        return max(1, (min(sides) + 128) // 256)

    def check_fits(self, sides: Sequence[int], levels: int = 1) -> None:
        """Refuses an image that is smaller than the window at the coarsest level."""
        side, shrink = min(sides), 2 ** (levels - 1)
        spare = shrink - 1 if self.keeps_edges else 0
        coarsest = (side + spare) // shrink
        if coarsest >= self.size:
            return
        fixes = [f"filter_size={coarsest} or less"] if coarsest else []
        halve = math.ceil if self.keeps_edges else math.floor
        if fitting := sum(halve(side / 2**level) >= self.size for level in range(levels)):
            fixes.append(f"at most {fitting} power_factors")
        if not fixes:
            fixes.append(f"filter_size={side} or less with a single entry in power_factors")
        pyramid = f" and {levels} power_factors" if levels > 1 else ""
        raise ValueError(
            f"Images of {'x'.join(map(str, sides))} pixels, after any crop or pooling, are too "
            f"small: with filter_size={self.size}{pyramid} each side must be at least "
            f"{self.size * shrink - spare}. Use larger images, or {', or '.join(fixes)}."
        )


def choose_window(
    rank: int,
    filter_size: int,
    filter_sigma: float,
    k1: float,
    k2: float,
    convention: str | None,
    implementation: str = "xla",
    *,
    multiscale: bool = False,
) -> Window:
    """Checks the options against each other, and settles what the convention decides."""
    size, sigma = checked("filter_size", filter_size), checked("filter_sigma", filter_sigma)
    tool = {"skimage": "scikit-image", "basicsr": "BasicSR"}.get(checked("convention", convention))
    if tool and multiscale:
        raise ValueError(
            f"{tool} has no MS-SSIM: convention must be None, 'tensorflow' or 'matlab'."
        )
    if convention == "skimage":
        size = 7 if isinstance(size, _Default) else size
        if size < 3 or size % 2 == 0:
            raise ValueError(
                f"With convention='skimage', filter_size must be odd and at least 3, got {size}."
            )
        if sigma != FILTER_SIGMA:
            raise ValueError(
                "convention='skimage' has a uniform window, so filter_sigma does not apply. For "
                "scikit-image's gaussian_weights=True, use_sample_covariance=False, leave it out."
            )
    constants = checked("k1", k1), checked("k2", k2)
    implementation = checked("implementation", implementation)
    return Window(rank, size, sigma, *constants, convention, implementation)


def brightness(rgb: Sequence[Array], color: str, max_val: Array, rounded: bool) -> Array:
    """One channel in place of three. `rounded` is for whole numbers, and rounds a half upwards."""
    weights, black = _COLOURS[color]

    def mix(weights: Sequence[float], start: Array) -> Array:
        return sum((weight * c for weight, c in zip(weights, rgb, strict=True)), start)

    if not rounded:
        return mix(weights, black * max_val)
    # Weights of eight bits multiply exactly, so float32's error cannot tip a pixel over a half.
    coarse = [math.floor(256 * weight) / 256 for weight in weights]
    fine = [weight - part for weight, part in zip(weights, coarse, strict=True)]
    exact, offset = mix(coarse, jnp.zeros_like(max_val)), black * max_val
    fractions = (exact - jnp.floor(exact)) + (offset - jnp.floor(offset))
    return jnp.floor(exact) + jnp.floor(offset) + jnp.floor(mix(fine, fractions + 0.5))
