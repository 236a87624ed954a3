"""The options that define a score, and their checks."""

import dataclasses
import math
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

DATA_FORMATS = ("NCHW", "NHWC", "NHW", "CHW", "HWC", "HW")
POWER_FACTORS = (0.0448, 0.2856, 0.3001, 0.2363, 0.1333)


def checked(name: str, value: Any) -> Any:
    """An option as a plain, hashable Python value."""
    return _CHECKS[name](name, value)


class Checked:
    """A frozen dataclass whose fields are options."""

    def __post_init__(self) -> None:
        for name, value in list(vars(self).items()):
            object.__setattr__(self, name, checked(name, value))


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Window(Checked):
    """What SSIM needs to know besides the images and their range."""

    filter_size: int
    filter_sigma: float
    k1: float
    k2: float

    @property
    def taps(self) -> tuple[float, ...]:
        """The weights along one axis. An even window is centred between two pixels."""
        squares = (np.arange(self.filter_size) - (self.filter_size - 1) / 2) ** 2
        weights = np.exp((squares.min() - squares) / self.filter_sigma / self.filter_sigma / 2)
        return tuple(float(weight) for weight in weights / weights.sum())

    def check_fits(self, height: int, width: int, levels: int = 1) -> None:
        """Refuses an image that is smaller than the window at the coarsest level."""
        side, shrink = min(height, width), 2 ** (levels - 1)
        if side >= self.filter_size * shrink:
            return
        fixes = []
        if side >= shrink:
            fixes.append(f"filter_size={side // shrink} or less")
        fitting_levels = (side // self.filter_size).bit_length()
        if fitting_levels:
            fixes.append(f"at most {fitting_levels} power_factors")
        if not fixes:
            fixes.append(f"filter_size={side} or less with a single entry in power_factors")
        pyramid = f" and {levels} power_factors" if levels > 1 else ""
        raise ValueError(
            f"Images of {height}x{width} pixels are too small: with filter_size={self.filter_size}"
            f"{pyramid} each side must be at least {self.filter_size * shrink}. "
            f"Use larger images, or {', or '.join(fixes)}."
        )


def _number(name: str, value: Any) -> int | float:
    if isinstance(value, jax.core.Tracer):
        raise TypeError(
            f"{name} is traced, but options must be known when compiling. "
            "Pass a Python number, or mark the argument static in jax.jit."
        )
    if isinstance(value, np.generic | np.ndarray | jax.Array) and value.ndim == 0:
        value = float(value) if jnp.issubdtype(value.dtype, jnp.floating) else value.item()
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise TypeError(f"{name} must be a number, got {value!r}.")
    return value


def _positive_float(name: str, value: object) -> float:
    number = _number(name, value)
    if not 0 < number < math.inf:
        raise ValueError(f"{name} must be positive and finite, got {number}.")
    return float(number)


def _positive_int(name: str, value: object) -> int:
    number = _number(name, value)
    if not isinstance(number, int):
        raise TypeError(f"{name} must be an integer, got {number}.")
    if number < 1:
        raise ValueError(f"{name} must be at least 1, got {number}.")
    return number


def _exponents(name: str, values: object) -> tuple[float, ...]:
    if isinstance(values, np.ndarray):
        values = values.tolist()
    if isinstance(values, str | set | dict) or not isinstance(values, Iterable):
        raise TypeError(
            f"{name} must be a sequence of numbers, one for each level; got {values!r}."
        )
    numbers = tuple(float(_number(f"each of {name}", value)) for value in values)
    if not any(numbers) or not all(0 <= number < math.inf for number in numbers):
        raise ValueError(
            f"{name} must be finite and not negative, with at least one above 0; got {numbers}."
        )
    return numbers


def _data_format(name: str, value: object) -> str | None:
    if value is None or (isinstance(value, str) and value in DATA_FORMATS):
        return value
    raise ValueError(f"{name} must be None or one of {DATA_FORMATS}, got {value!r}.")


_CHECKS: dict[str, Callable[[str, Any], object]] = {
    **dict.fromkeys(("filter_sigma", "k1", "k2"), _positive_float),
    "max_val": lambda name, value: None if value is None else _positive_float(name, value),
    "power_factors": _exponents,
    "filter_size": _positive_int,
    "data_format": _data_format,
}
