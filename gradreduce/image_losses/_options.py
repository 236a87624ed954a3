"""Checks on options. Each returns a plain, hashable Python value."""

import math
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

DATA_FORMATS = ("NCHW", "NHWC", "NHW", "CHW", "HWC", "HW")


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


def positive_float(name: str, value: object) -> float:
    number = _number(name, value)
    if not 0 < number < math.inf:
        raise ValueError(f"{name} must be positive and finite, got {number}.")
    return float(number)


def optional_positive_float(name: str, value: object) -> float | None:
    return None if value is None else positive_float(name, value)


def positive_int(name: str, value: object) -> int:
    number = _number(name, value)
    if not isinstance(number, int):
        raise TypeError(f"{name} must be an integer, got {number}.")
    if number < 1:
        raise ValueError(f"{name} must be at least 1, got {number}.")
    return number


def exponents(name: str, values: object) -> tuple[float, ...]:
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


def data_format(name: str, value: object) -> str | None:
    if value is None or (isinstance(value, str) and value in DATA_FORMATS):
        return value
    raise ValueError(f"{name} must be None or one of {DATA_FORMATS}, got {value!r}.")
