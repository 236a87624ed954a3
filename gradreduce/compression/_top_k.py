"""Only the largest values."""

import functools
import math
from dataclasses import dataclass

import jax.numpy as jnp
from jax import Array, lax

from gradreduce.compression._algorithm import ErrorFeedback, Outcome, all_finite
from gradreduce.compression._patterns import ceil_div, padded_rows, sum_senders
from gradreduce.core.axis import Axis
from gradreduce.core.checks import is_finite_number
from gradreduce.exchange import Exchange, Gather, Sum, stored_on_cpu

_LARGEST_EXACT = 4096
_GROUPS_PER_VALUE = 3
_ROW_MASK = 31


@dataclass(frozen=True)
class TopK(ErrorFeedback):
    """Sends the largest `fraction` of each leaf, with error feedback. Named "topk".

    Up to 4,096 elements the choice is exact. A larger leaf is dealt into three or more
    interleaved groups for each value to send, and the largest of the groups' maxima are sent.
    That finds about 85% of the true top values; the rest wait in the residual.
    """

    fraction: float = 0.01

    def __post_init__(self) -> None:
        if not is_finite_number(self.fraction) or not 0 < self.fraction <= 1:
            raise ValueError(
                f"fraction is the share of values to send and must be in (0, 1], such as 0.01; "
                f"got {self.fraction!r}."
            )

    def _send(self, grad: Array, state: dict[str, Array], axis: Axis) -> Exchange[Outcome]:
        flat, residual = grad.ravel(), state["residual"].ravel()
        count = math.ceil(round(self.fraction * grad.size, 6)) or 1
        indices = _largest(flat, residual, count)
        chosen = indices, flat[indices] + residual[indices]

        def add_to(total: Array, chosen: tuple[Array, Array]) -> Array:
            return total.at[chosen[0]].add(chosen[1], unique_indices=True)

        spread = functools.partial(add_to, jnp.zeros(grad.size, jnp.float32))
        if Gather.cost(8 * count, axis.size) > Sum.cost(4 * grad.size, axis.size):
            total = yield Sum(spread(chosen))
            finite = all_finite(total)
        else:
            gathered = yield Gather(chosen)
            total, finite = sum_senders(spread, gathered, add_to), all_finite(gathered[1])

        def next_state() -> dict[str, Array]:
            corrected = jnp.atleast_1d(grad + state["residual"])
            sent = jnp.unravel_index(indices, corrected.shape)
            return {"residual": corrected.at[sent].set(0, unique_indices=True).reshape(grad.shape)}

        return Outcome(total.reshape(grad.shape), next_state, finite)


def _largest(grad: Array, residual: Array, count: int) -> Array:
    """The distinct positions of `count` sums of large magnitude, non-finite ones first."""
    length = min(grad.size // (_GROUPS_PER_VALUE * count), _ROW_MASK + 1)
    if grad.size <= _LARGEST_EXACT or length < 2:
        return _top_positions(_magnitudes(grad + residual), count)
    # An odd stride keeps a matrix's column from falling into a few groups.
    groups = ceil_div(grad.size, length) | 1

    def keys(row: int) -> Array:
        # The low bits carry the row, so one maximum finds both the value and its place.
        part = slice(row * groups, (row + 1) * groups)
        tagged = _magnitudes(grad[part] + residual[part]) & ~_ROW_MASK | row
        return padded_rows(tagged, groups)

    maxima = stored_on_cpu(functools.reduce(jnp.maximum, map(keys, range(length))))
    group = _top_positions(maxima, count)
    return (maxima[group] & _ROW_MASK) * groups + group


def _magnitudes(x: Array) -> Array:
    """As integers, magnitudes keep their order and NaNs come above infinity."""
    return lax.bitcast_convert_type(x, jnp.int32) & 0x7FFFFFFF


def _top_positions(keys: Array, count: int) -> Array:
    # Only float32 has a fast top_k on the CPU. Halved and raised, each key is a normal float.
    positions: Array = lax.top_k(lax.bitcast_convert_type((keys >> 1) + 2**23, jnp.float32), count)[
        1
    ]
    return positions
