"""Only the largest values."""

import functools
import math
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from gradreduce.compression._base import Algorithm, Outcome, all_finite
from gradreduce.core.axis import Axis
from gradreduce.core.backend import by_platform, stored_on_cpu
from gradreduce.core.checks import is_finite_number
from gradreduce.core.row_tensor import RowTensor
from gradreduce.exchange import Exchange, Gather, Sum, together

_LONGEST_INDEXED = 2**30  # by int32, with room for padding
_LARGEST_EXACT = 4096
_GROUPS_PER_VALUE = 3
_ROW_MASK = 31


@dataclass(frozen=True)
class TopK(Algorithm):
    """Sends the largest `fraction` of each leaf, with error feedback. Named "topk".

    Up to 4,096 elements the choice is exact. A larger leaf is dealt into three or more
    interleaved groups for each value to send, and the largest of the groups' maxima are sent.
    That finds about 85% of the true top values; the rest wait in the residual.

    Example:
        >>> reducer = gr.DistributedGradReducer(compression=gr.compression.TopK(0.025))
        >>> round(reducer.traffic(jnp.zeros((1024, 1024)), replicas=8).saving)
        5
    """

    fraction: float = 0.01

    def __post_init__(self) -> None:
        if not is_finite_number(self.fraction) or not 0 < self.fraction <= 1:
            raise ValueError(
                f"fraction is the share of values to send and must be in (0, 1], such as 0.01; "
                f"got {self.fraction!r}."
            )

    @property
    def _stateful(self) -> bool:
        return True

    @property
    def _takes_parts(self) -> bool:
        return True

    @property
    def _remedy_for_delay(self) -> str:
        return 'Raise its fraction, or use compression="int2", which sends every value each time.'

    def _sum(self, grad: Array, state: Any, axis: Axis) -> Exchange[Outcome]:
        wanted = (grad + state["residual"]).ravel()
        pieces = jnp.array_split(wanted, -(-grad.size // _LONGEST_INDEXED))
        outcomes = yield from together([self._sum_flat(x, axis) for x in pieces])
        totals, unsent, finite = zip(*outcomes, strict=True)
        total, residual = (jnp.concatenate(x).reshape(grad.shape) for x in (totals, unsent))
        return Outcome(total, {"residual": residual}, jnp.stack(finite).all())

    def _sum_flat(self, x: Array, axis: Axis) -> Exchange[tuple[Array, Array, Array]]:
        count = math.ceil(round(self.fraction * x.size, 6)) or 1
        with jax.named_scope("encode"):
            indices = _largest(x, count)
            values, unsent = x[indices], x.at[indices].set(0, unique_indices=True)
        if Gather.cost(8 * count, axis.size) > Sum.cost(4 * x.size, axis.size):
            total = yield Sum(jnp.zeros_like(x).at[indices].set(values, unique_indices=True))
            return total, unsent, all_finite(total)
        indices, values = yield Gather((indices, values))
        with jax.named_scope("decode"):
            total = RowTensor(indices.ravel(), values.ravel(), x.shape).to_dense()
        return total, unsent, all_finite(values)


def _largest(x: Array, count: int) -> Array:
    """The distinct positions of `count` values of large magnitude, non-finite ones first."""
    length = min(x.size // (_GROUPS_PER_VALUE * count), _ROW_MASK + 1)
    if x.size <= _LARGEST_EXACT or length < 2:
        return _top_positions(_magnitudes(x), count)
    # An odd stride keeps a matrix's column from falling into a few groups.
    groups = -(-x.size // length) | 1

    def keys(part: Array, rows: Array | int, size: int) -> Array:
        # The low bits carry the row, so one maximum finds both the value and its place.
        return jnp.pad(_magnitudes(part) & ~_ROW_MASK | rows, (0, size - len(part)))

    def reduced(x: Array) -> Array:
        tagged = keys(x, lax.iota(jnp.int32, x.size) // groups, length * groups)
        return tagged.reshape(length, groups).max(0)

    def unrolled(x: Array) -> Array:
        rows = [keys(x[i * groups : (i + 1) * groups], i, groups) for i in range(length)]
        return stored_on_cpu(functools.reduce(jnp.maximum, rows))

    maxima = by_platform(x, cpu=unrolled, default=reduced)
    group = _top_positions(maxima, count)
    return (maxima[group] & _ROW_MASK) * groups + group


def _magnitudes(x: Array) -> Array:
    """As integers, magnitudes keep their order and NaNs come above infinity."""
    return lax.bitcast_convert_type(x, jnp.int32) & 0x7FFFFFFF


def _top_positions(keys: Array, count: int) -> Array:
    """Where the `count` largest of these non-negative integers are; of equal ones, the first."""

    def by_bisection(keys: Array) -> Array:
        # A CPU's top_k sorts, which takes ten times as long.
        def try_bit(bit: Array, least: Array) -> Array:
            higher = least | jnp.int32(2**30) >> jnp.int32(bit)
            return jnp.where((keys >= higher).sum() >= count, higher, least)

        least = lax.fori_loop(0, 31, try_bit, keys[0] & 0)
        above, ties = keys > least, keys == least
        chosen = above | ties & (jnp.cumsum(ties) <= count - above.sum())
        places = jnp.where(chosen, jnp.cumsum(chosen) - 1, count)
        return (keys[:count] & 0).at[places].set(lax.iota(jnp.int32, len(keys)), mode="drop")

    positions: Array = by_platform(keys, cpu=by_bisection, default=lambda x: lax.top_k(x, count)[1])
    return positions
