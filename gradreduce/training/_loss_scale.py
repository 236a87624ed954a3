"""Loss scaling, which keeps float16 gradients from vanishing."""

import collections
import warnings
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from gradreduce.core.checks import is_finite_number, whole_number

# Its reciprocal is still a normal float32.
_LARGEST_SCALE = 2.0**126
_OVERFLOWS_BEFORE_WARNING = 5


class LossScaleState(NamedTuple):
    scale: Array
    clean_steps: Array


@dataclass(frozen=True)
class FixedLossScale:
    """Multiplies the loss by `scale`, and skips steps whose gradient is not finite.

    >>> step = gr.TrainStep(lambda w, x: w * x.sum(), optax.sgd(1), loss_scale=gr.FixedLossScale(8))
    >>> state, metrics = step(step.init(0.0), np.full(8, np.inf))
    >>> bool(metrics.skipped), float(step.params(state))
    (True, 0.0)
    """

    scale: float

    def __post_init__(self) -> None:
        if not is_finite_number(self.scale) or not 0 < self.scale <= _LARGEST_SCALE:
            raise ValueError(f"scale must be a positive number, such as 1024; got {self.scale!r}.")


@dataclass(frozen=True)
class DynamicLossScale:
    """A loss scale that follows the gradients.

    A step that overflows is skipped and divides the scale by `factor`, never below 1. After
    `window` clean optimizer steps in a row the scale is multiplied by `factor`.

    >>> scale = gr.DynamicLossScale(initial_scale=1024)
    >>> step = gr.TrainStep(lambda w, x: w * x.sum(), optax.sgd(1), loss_scale=scale)
    >>> float(step(step.init(0.0), np.full(8, np.inf))[1].loss_scale)
    512.0
    """

    initial_scale: float = 2.0**15
    factor: float = 2.0
    window: int = 2000

    def __post_init__(self) -> None:
        whole_number("window", self.window)
        if not is_finite_number(self.initial_scale) or not (
            1 <= self.initial_scale <= _LARGEST_SCALE
        ):
            raise ValueError(f"initial_scale must be at least 1; got {self.initial_scale!r}.")
        if not is_finite_number(self.factor) or self.factor <= 1:
            raise ValueError(f"factor must be a number above 1, such as 2; got {self.factor!r}.")


LossScale = FixedLossScale | DynamicLossScale
NO_SCALING = FixedLossScale(1)  # It only skips steps whose gradient is not finite.


def as_loss_scale(option: Any) -> LossScale | None:
    if option is None or isinstance(option, LossScale):
        return option
    if is_finite_number(option):
        return FixedLossScale(option)
    if isinstance(option, str) and option == "dynamic":
        return DynamicLossScale()
    raise TypeError(
        f"loss_scale must be a number, 'dynamic', gr.FixedLossScale(...) or "
        f"gr.DynamicLossScale(...); got {option!r}."
    )


def first_scale(option: LossScale) -> LossScaleState:
    scale = option.scale if isinstance(option, FixedLossScale) else option.initial_scale
    return LossScaleState(jnp.float32(scale), jnp.int32(0))


def next_scale(
    option: LossScale, state: LossScaleState, stepped: Array, skipped: Array
) -> LossScaleState:
    """Within an accumulation window, where nothing steps or skips, the scale stays."""
    if isinstance(option, FixedLossScale):
        return state
    clean_steps = jnp.where(skipped, 0, state.clean_steps + stepped)
    grows = clean_steps >= option.window
    scale = jnp.where(grows, jnp.minimum(state.scale * option.factor, _LARGEST_SCALE), state.scale)
    scale = jnp.where(skipped, jnp.maximum(scale / option.factor, 1), scale)
    return LossScaleState(scale, jnp.where(grows, 0, clean_steps))


class OverflowWatch:
    """Warns when windows keep overflowing at a scale that cannot fall. It waits for no step."""

    def __init__(self) -> None:
        self._pending: collections.deque[Any] = collections.deque()
        self._in_a_row = 0

    @staticmethod
    def outcome(before: LossScaleState, after: LossScaleState, counts: Any, skipped: Any) -> Array:
        """The scale if a window overflowed and left it as it was, -1 if one counted, or else 0."""
        is_stuck = skipped & (after.scale == before.scale)
        return jnp.where(is_stuck, after.scale, jnp.where(counts, -1.0, 0.0))

    def note(self, outcome: Array) -> None:
        self._pending.append(outcome)
        while self._pending and self._pending[0].is_ready():
            scale = float(self._pending.popleft())
            self._in_a_row = 0 if scale < 0 else self._in_a_row + (scale > 0)
            if scale > 0 and self._in_a_row == _OVERFLOWS_BEFORE_WARNING:
                warnings.warn(
                    f"{self._in_a_row} optimizer steps in a row were skipped, because gradients "
                    f"are not finite at a loss scale of {scale:g}, which will not fall further. "
                    f"Nothing is being trained. Use a smaller fixed loss_scale, which may be "
                    f"below 1, compute in bfloat16, or look for a NaN in the data or the model.",
                    RuntimeWarning,
                    stacklevel=4,
                )
