"""Only the largest values."""

import math
from dataclasses import dataclass

import jax.numpy as jnp
from jax import Array, lax

from gradreduce._checks import is_finite_number
from gradreduce.axis import Axis
from gradreduce.compression._algorithm import ErrorFeedback, Outcome, all_finite
from gradreduce.compression._patterns import ceil_div, padded_rows, sum_senders
from gradreduce.exchange import Exchange, Gather, Sum

_LARGEST_EXACT = 4096
_GROUPS_PER_VALUE = 3
_LONGEST_GROUP = 256


@dataclass(frozen=True)
class TopK(ErrorFeedback):
    """Sends the largest `fraction` of each leaf, with error feedback. Named "topk".

    Up to 4,096 elements the choice is exact. A larger leaf is dealt into three interleaved
    groups for each value to send, and the largest of the groups' maxima are sent. That finds
    about 85% of the true top values; the rest wait in the residual.
    """

    fraction: float = 0.01

    def __post_init__(self) -> None:
        if not is_finite_number(self.fraction) or not 0 < self.fraction <= 1:
            raise ValueError(
                f"fraction is the share of values to send and must be in (0, 1], such as 0.01; "
                f"got {self.fraction!r}."
            )

    def _send(self, grad: Array, state: dict[str, Array], axis: Axis) -> Exchange[Outcome]:
        corrected = (grad + state["residual"]).ravel()
        count = math.ceil(round(self.fraction * grad.size, 6)) or 1
        indices = _largest(corrected, count)
        chosen = indices, corrected[indices]

        def spread(chosen: tuple[Array, Array]) -> Array:
            indices, values = chosen
            return jnp.zeros(grad.size, jnp.float32).at[indices].add(values, unique_indices=True)

        if Gather.cost(8 * count, axis.size) > Sum.cost(4 * grad.size, axis.size):
            total = yield Sum(spread(chosen))
            finite = all_finite(total)
        else:
            gathered = yield Gather(chosen)
            total, finite = sum_senders(spread, gathered), all_finite(gathered[1])
        residual = corrected.at[indices].set(0, unique_indices=True)
        return Outcome(
            total.reshape(grad.shape), {"residual": residual.reshape(grad.shape)}, finite
        )


def _largest(x: Array, count: int) -> Array:
    """The distinct positions of `count` values of large magnitude, non-finite ones first."""
    # As integers, magnitudes keep their order and NaNs come above infinity.
    magnitudes = lax.bitcast_convert_type(x, jnp.int32) & 0x7FFFFFFF
    length = min(x.size // (_GROUPS_PER_VALUE * count), _LONGEST_GROUP)
    if x.size <= _LARGEST_EXACT or length < 2:
        return lax.top_k(magnitudes, count)[1]
    # An odd stride keeps a matrix's column from falling into a few groups.
    groups = ceil_div(x.size, length) | 1
    # The low byte carries the row, so one maximum finds both the value and its place. Earlier
    # rows win ties, so that padding is never chosen.
    rows = jnp.arange(length, dtype=jnp.int32)[:, None]
    keys = (padded_rows(magnitudes, length, groups) & ~0xFF) | (0xFF - rows)
    best, group = lax.top_k(jnp.max(keys, axis=0), count)
    positions: Array = (0xFF - (best & 0xFF)) * groups + group
    return positions
