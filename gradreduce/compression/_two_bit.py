"""MXNet's 2-bit quantisation."""

import importlib
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import jax.numpy as jnp
import numpy as np
from jax import Array

from gradreduce.compression._algorithm import ErrorFeedback, Outcome
from gradreduce.compression._code_sums import CodeSums
from gradreduce.compression._patterns import TINY
from gradreduce.compression.kernels.two_bit_xla import (
    Level,
    any_not_finite,
    corrected,
    unsent,
    word_count,
)
from gradreduce.core.axis import Axis
from gradreduce.core.checks import is_finite_number
from gradreduce.exchange import Exchange, Gather, Max, Sum

_HUGE = float(np.finfo(np.float32).max)


@dataclass(frozen=True, init=False, repr=False)
class TwoBit(ErrorFeedback):
    """Sends each value as a negative threshold, zero or a positive threshold. Named "2bit".

    The gradient is added to a residual. Where that has reached a threshold, the threshold is
    sent and subtracted.

    Args:
        threshold: `t` sets the thresholds to `-t` and `t`; the default is 0.5. With "auto" the
            replicas agree on one for each leaf at each step.
        neg_threshold: A negative threshold, given with `pos_threshold` in place of `threshold`.
        pos_threshold: The positive one.
        implementation: "xla", or "pallas" for the TPU and GPU kernels, which a CPU interprets.
    """

    threshold: float | Literal["auto"] | None
    neg_threshold: float | None
    pos_threshold: float | None
    implementation: Literal["xla", "pallas"]

    def __init__(
        self,
        threshold: float | Literal["auto"] | None = None,
        *,
        neg_threshold: float | None = None,
        pos_threshold: float | None = None,
        implementation: Literal["xla", "pallas"] = "xla",
    ) -> None:
        if neg_threshold is None and pos_threshold is None:
            if threshold != "auto":
                threshold = _checked("threshold", 0.5 if threshold is None else threshold, +1)
        elif threshold is not None or neg_threshold is None or pos_threshold is None:
            raise ValueError("Give either threshold, or both neg_threshold and pos_threshold.")
        else:
            neg_threshold = _checked("neg_threshold", neg_threshold, -1)
            pos_threshold = _checked("pos_threshold", pos_threshold, +1)
        if implementation not in ("xla", "pallas"):
            raise ValueError(f"implementation must be 'xla' or 'pallas'; got {implementation!r}.")
        object.__setattr__(self, "threshold", threshold)
        object.__setattr__(self, "neg_threshold", neg_threshold)
        object.__setattr__(self, "pos_threshold", pos_threshold)
        object.__setattr__(self, "implementation", implementation)

    def quantize(self, grad: Array, residual: Array) -> tuple[Array, Array]:
        """Returns `ceil(grad.size / 16)` uint32 words and the next float32 residual.

        Where `grad + residual` is not finite, the code stands for NaN and the residual stays.
        """
        grad, residual = jnp.asarray(grad, jnp.float32), jnp.asarray(residual, jnp.float32)
        if grad.shape != residual.shape:
            raise ValueError(
                f"The residual has shape {residual.shape} but the gradient {grad.shape}. "
                f"Start from jnp.zeros(grad.shape)."
            )
        result: tuple[Array, Array] = self._kernels.quantize(grad, residual, *self._fixed_levels())
        return result

    def dequantize(self, packed: Array, shape: int | Sequence[int]) -> Array:
        """Returns the float32 array of `shape` that the words from `quantize` stand for."""
        shape = tuple(shape) if isinstance(shape, Sequence) else (operator.index(shape),)
        packed, size = jnp.asarray(packed), math.prod(shape)
        if packed.dtype != jnp.uint32 or packed.shape != (word_count(size),):
            raise ValueError(
                f"Shape {shape} packs into uint32[{word_count(size)}], but got "
                f"{packed.dtype}{list(packed.shape)}. Pass the shape that was quantized."
            )
        flat: Array = self._kernels.dequantize_sum(packed[None], size, *self._fixed_levels())
        return flat.reshape(shape)

    @property
    def _kernels(self) -> Any:
        # Pallas is slow to import, so it is loaded only for those who choose it.
        return importlib.import_module(f"{__package__}.kernels.two_bit_{self.implementation}")

    def _fixed_levels(self) -> tuple[float, float]:
        if self.neg_threshold is not None and self.pos_threshold is not None:
            return self.neg_threshold, self.pos_threshold
        if not isinstance(self.threshold, float):
            raise ValueError(
                "The replicas agree on threshold='auto' inside a reducer. To call quantize or "
                "dequantize yourself, give a number."
            )
        return -self.threshold, self.threshold

    def _levels(self, wanted: Array, axis: Axis) -> Exchange[tuple[Level, Level]]:
        if self.threshold != "auto":
            return self._fixed_levels()
        level = yield from _agreed_threshold(wanted, axis)
        return -level, level

    def _send(self, grad: Array, state: dict[str, Array], axis: Axis) -> Exchange[Outcome]:
        neg, pos = yield from self._levels(grad + state["residual"], axis)
        packed, residual = self._kernels.quantize(grad, state["residual"], neg, pos)
        sums = CodeSums(axis.size, symmetric=self.threshold is not None)
        if Gather.cost(packed.nbytes, axis.size) <= sums.cost(len(packed)):
            gathered = yield Gather(packed)
            total = self._kernels.dequantize_sum(gathered, grad.size, neg, pos)
            finite = ~any_not_finite(gathered)
        else:
            flag = Max(any_not_finite(packed).astype(jnp.int32))
            planes, not_finite = yield from sums.exchange(packed, axis, flag)
            total, finite = sums.decode(planes, grad.size, neg, pos), not_finite == 0

        def next_state() -> dict[str, Array]:
            if self.implementation == "pallas":
                return {"residual": residual}
            return {"residual": unsent(corrected(grad, state["residual"]), neg, pos)}

        return Outcome(total.reshape(grad.shape), next_state, finite)

    def __repr__(self) -> str:
        shown = {name: value for name, value in vars(self).items() if value not in (None, "xla")}
        return f"TwoBit({', '.join(f'{name}={value!r}' for name, value in shown.items())})"


def _agreed_threshold(wanted: Array, axis: Axis) -> Exchange[Array]:
    """The mean magnitude over all replicas, with each value weighted by its own magnitude.

    That is about 1.25 standard deviations of a normal gradient, and unlike a plain mean it is
    not dragged down by the zeros of a sparse one.
    """
    magnitudes = jnp.abs(wanted)
    total = yield Sum(jnp.mean(magnitudes))
    # Dividing first, as squares would leave float32's range long before the values do.
    level = yield Sum(jnp.mean(magnitudes * (magnitudes / jnp.maximum(total, TINY))))
    return jnp.where(jnp.isfinite(level), jnp.maximum(level, TINY), _HUGE / 2 / axis.size)


def _checked(name: str, value: Any, sign: int) -> float:
    if not is_finite_number(value) or not TINY <= sign * float(value) <= _HUGE:
        wanted = "positive" if sign > 0 else "negative"
        raise ValueError(
            f"{name} must be a {wanted} number that float32 can hold, such as {sign * 0.5}; "
            f"got {value!r}."
        )
    return float(value)
