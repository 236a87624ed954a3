"""A few bits a value, with a scale for each row and each column."""

import functools
import math
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from gradreduce.compression._base import Leaf, Shape
from gradreduce.compression._codec import Codec
from gradreduce.compression._layout import Layout
from gradreduce.compression.kernels.packing import pack, unpack
from gradreduce.core.axis import Axis
from gradreduce.core.backend import stored_on_cpu, sum_senders
from gradreduce.core.checks import whole_number
from gradreduce.exchange import Exchange, Sum

_SMALLEST_LEAF = 32
# An idle row's residual decays; near float32's limit its scale could not be inverted.
_NEGLIGIBLE, _HUGE = 2.0**-118, 2.0**126
# By bits, the best step between even levels for a standard normal value, and its squared error
# (Max, 1960). With more bits, levels that reach the row's peak are fine enough.
_NORMAL = {1: (1.596, 0.3634), 2: (0.9957, 0.1188), 3: (0.586, 0.0374), 4: (0.3352, 0.0115)}


class Payload(NamedTuple):
    codes: Array
    steps: Array  # for each row; the lowest bit says that its levels reach its peak


@dataclass(frozen=True)
class Quantized(Codec):
    """Rounds to `2**bits` even levels, with error feedback. Named "int4" and "int2".

    Each row has its own scale, and the replicas agree on one for each column. So the error stays
    small beside each value's own size, which is what Adam needs.

    Args:
        bits: For each value on its way to be summed, from 1 to 8.
        return_bits: For each value of the sum on its way back, where there is one: among few
            replicas it is cheaper to swap payloads. By default `bits`, but at least 2.
        error_feedback: False keeps no residual, which saves a float32 copy of the gradient on
            each replica. What rounding loses is then lost, so use it with 8 bits.

    Example:
        >>> reducer = gr.DistributedGradReducer(compression=gr.compression.Quantized(4))
        >>> round(reducer.traffic(jnp.zeros((1024, 1024)), replicas=8).saving)
        8
    """

    bits: int = 4
    _: KW_ONLY
    return_bits: int | None = None
    error_feedback: bool = True

    _padding = "symmetric"  # Zeros would shrink the scale of a vector's last run.

    def __post_init__(self) -> None:
        for name in ["bits"] if self.return_bits is None else ["bits", "return_bits"]:
            object.__setattr__(self, name, whole_number(name, getattr(self, name)))
            if getattr(self, name) > 8:
                raise ValueError(f"{name} must be at most 8. For 16, use 'bf16' or 'fp16'.")
        if not isinstance(self.error_feedback, bool):
            raise TypeError(f"error_feedback must be True or False; got {self.error_feedback!r}.")

    @property
    def _stateful(self) -> bool:
        return self.error_feedback

    @property
    def _return_codec(self) -> "Quantized":
        return Quantized(self.return_bits or max(self.bits, 2))

    def _applies_to(self, shape: Shape) -> bool:
        return math.prod(shape) >= _SMALLEST_LEAF

    def _turn(self, shape: Shape, replicas: int) -> tuple[int, ...]:
        # Shared scales fit badly along a vocabulary, of which each of many replicas sees other
        # words. So the longer side gives the rows, whose scales are a replica's own.
        fold = self._as_matrices(shape)
        is_wide = fold is not None and fold[1:] == shape[-2:] and shape[-1] >= 2 * shape[-2]
        return (-1, -2) if is_wide and replicas > 2 else ()

    def _disturbs_zero_rows(self, leaf: Leaf, axis: Axis) -> bool:
        """Zeros are safe only where they have a row's or a column's scale to themselves."""
        shape, turn = leaf.grad.shape, self._axis_to_move(leaf, axis)
        if math.prod(shape[:-1]) == 1:
            return False
        order, parts = list(range(len(shape))), 1 if leaf.split is None else axis.size
        if turn:
            order.insert(turn[1] % len(shape), order.pop(turn[0]))
        _, rows, width = self._fold(tuple(shape[i] for i in order), parts)
        if order[-1] == len(shape) - 1:
            return shape[-1] % width != 0
        is_transposed = order[-2] == len(shape) - 1 and width == shape[-2]
        return not (is_transposed and rows > 1 and rows * parts == shape[-1])

    def _encode_scaled(self, x: Array, layout: Layout) -> Exchange[tuple[Any, Array | None]]:
        if x.shape[2] == 1:  # The runs of a vector have no columns.
            return (yield from super()._encode_scaled(x, layout))
        columns = yield Sum(_column_sizes(x, self.bits))
        if self.bits > 2:  # Coarse, so that the order of a sum cannot move a fine rounding.
            columns = lax.reduce_precision(columns, 8, 3)
        return _encode_over(x, columns, self.bits), columns

    def _encode(self, rows: Array) -> Payload:
        payload: Payload = _encode(rows, self.bits)
        return payload

    def _decode(self, payload: Payload, width: int) -> Array:
        rows: Array = _decode(unpack(payload.codes, self.bits, width), payload.steps, self.bits)
        return rows

    def _add(self, stacked: Payload, width: int) -> Array:
        codes = unpack(stacked.codes, self.bits, width)
        total: Array = sum_senders(lambda x: _decode(*x, self.bits), (codes, stacked.steps))
        return total

    def _faults(self, payload: Payload, width: int) -> Array:
        return 0 * payload.steps

    def __repr__(self) -> str:
        if type(self) is not Quantized:
            return f"{type(self).__name__}()"
        back = "" if self.return_bits is None else f", return_bits={self.return_bits}"
        return f"Quantized({self.bits}{back}{'' if self._stateful else ', error_feedback=False'})"


@dataclass(frozen=True, repr=False)
class Int8(Quantized):
    """`Quantized(8)`. Named "int8".

    Example:
        >>> reducer = gr.DistributedGradReducer(compression=gr.compression.Int8())
        >>> round(reducer.traffic(jnp.zeros((1024, 1024)), replicas=8).saving)
        4
    """

    bits: int = field(default=8, init=False)
    return_bits: int | None = field(default=None, init=False)
    error_feedback: bool = field(default=True, init=False)


@dataclass(frozen=True, repr=False)
class OneBit(Quantized):
    """`Quantized(1)`: signs on the way out, and two bits on the way back. Named "1bit".

    Example:
        >>> reducer = gr.DistributedGradReducer(compression=gr.compression.OneBit())
        >>> round(reducer.traffic(jnp.zeros((1024, 1024)), replicas=8).saving)
        20
    """

    bits: int = field(default=1, init=False)
    return_bits: int | None = field(default=None, init=False)
    error_feedback: bool = field(default=True, init=False)


def _inverse(x: Array) -> Array:
    return 1 / jnp.where(jnp.abs(x) > _NEGLIGIBLE, jnp.clip(x, -_HUGE, _HUGE), jnp.inf)


@functools.partial(jax.jit, static_argnums=1)
@jax.named_scope("encode")
def _column_sizes(x: Array, bits: int) -> Array:
    """Each column's typical size, once every row has been brought to the same size."""
    parts, _, rows, width = x.shape
    if bits <= 2:
        # Only over the root mean square is a coarse rounding's error smaller than the column
        # itself. Over a mean, dying units' heavy tails make the other columns' residuals diverge.
        weights = _inverse(jnp.abs(x).max(3, keepdims=True))
        return jnp.sqrt(jnp.square(jnp.abs(x) * weights).mean((0, 2), keepdims=True))
    level = x
    # In a narrow matrix one large column distorts the rows' sizes, which a second round corrects.
    for _ in range(2 if width < 32 else 1):
        weights = _inverse(jnp.abs(level).sum(3, keepdims=True))
        sizes = (jnp.abs(x) * weights).sum((0, 2), keepdims=True) * (width / (parts * rows))
        level = x * _inverse(sizes)
    if width >= 32:
        # A column that is seldom used has a small mean, and its values would become their rows'
        # peaks. So its largest value counts too, up to a bound that spares it from an outlier;
        # but not where one column decides the rows' sizes, which makes the others' largest noise.
        largest = jnp.minimum((jnp.abs(x) * (weights * width)).max((0, 2), keepdims=True), 8)
        is_even = sizes.max(3, keepdims=True) < width / 2
        sizes = jnp.maximum(sizes, jnp.where(is_even, largest / 4, 0))
    return sizes


@functools.partial(jax.jit, static_argnums=2)
@jax.named_scope("encode")
def _encode_over(x: Array, columns: Array, bits: int) -> Payload:
    level = stored_on_cpu(x * _inverse(columns))
    payload = _encode(level, bits, has_columns=True)
    return Payload(*(lax.collapse(part, 0, 3) for part in payload))


@functools.partial(jax.jit, static_argnames=("bits", "has_columns"))
def _encode(rows: Array, bits: int, has_columns: bool = False) -> Payload:
    """Gives each row the better of two sets of levels.

    One fits the bulk of the values and keeps their norm. The other holds zero and reaches the
    largest value, so that an outlier arrives whole and does not spill into its neighbours.
    """
    width, half = rows.shape[-1], 2 ** (bits - 1)
    if bits == 1:  # Its only level beside zero must have the peak's sign.
        high, low = rows.max(-1, keepdims=True), rows.min(-1, keepdims=True)
        peak = jnp.where(high >= -low, high, low)
    else:
        peak = jnp.abs(rows).max(-1, keepdims=True)
    peak = jnp.clip(peak, -_HUGE, _HUGE)
    inverse = _inverse(peak)
    # In units of the peak, as squares leave float32's range long before the values do.
    energy = jnp.square(rows * inverse).sum(-1, keepdims=True)
    spacing = step = jnp.full_like(peak, 1 / max(half - 1, 1))
    reaches = jnp.ones_like(peak, bool)
    if bits in _NORMAL:
        normal_step, normal_error = _NORMAL[bits]
        bulk = normal_step * jnp.sqrt(energy / width)
        if bits > 2:  # Gradients have heavier tails than a normal variable.
            bulk = jnp.maximum(bulk, jnp.sqrt(bulk / half))
        clipped = jnp.maximum(1 - (half - 0.5) * bulk, 0) ** 2
        rounded = energy - 1 if bits == 1 else jnp.minimum(energy - 1, width * step**2 / 12)
        reaches = rounded < normal_error / normal_step**2 * width * bulk**2 + clipped
        spacing = jnp.where(reaches, step, bulk)
        gain = 1 / math.sqrt(1 - normal_error) if bits <= 2 else 1
        if bits == 1 and has_columns:  # Halfway to least squares, which trains better under Adam.
            gain *= 0.9
        step = jnp.where(reaches, step, bulk * gain)
    step = jnp.where(inverse == 0, 0, step * jnp.where(reaches, peak, jnp.abs(peak)))
    if not has_columns:
        step += 0 * energy  # A CPU's maximum can drop a NaN; columns' sums would show it.
    marked = lax.bitcast_convert_type(step, jnp.uint32) >> 1 << 1 | reaches.astype(jnp.uint32)
    factor = jnp.where(reaches, inverse, jnp.abs(inverse)) / spacing
    both = jnp.concatenate([lax.bitcast_convert_type(marked, jnp.float32), factor], axis=-1)
    steps, factor = jnp.split(stored_on_cpu(both), 2, axis=-1)
    codes = jnp.clip(jnp.floor(rows * factor + (_zero(steps, bits) + 0.5)), 0, 2 * half - 1)
    # Adding 2**23 leaves an integer in the low bits, which is faster than a cast.
    codes = stored_on_cpu(lax.bitcast_convert_type(codes + 2**23, jnp.uint32).astype(jnp.uint8))
    return Payload(pack(codes, bits, jnp.uint32 if 8 % bits else jnp.uint8), steps)


@functools.partial(jax.jit, static_argnums=2)
def _decode(codes: Array, steps: Array, bits: int) -> Array:
    step = lax.bitcast_convert_type(steps, jnp.uint32) >> 1 << 1
    return (codes.astype(jnp.float32) - _zero(steps, bits)) * lax.bitcast_convert_type(
        step, jnp.float32
    )


def _zero(steps: Array, bits: int) -> Array:
    """The code that stands for zero, or the middle between the two nearest."""
    reaches = lax.bitcast_convert_type(steps, jnp.uint32) & 1
    return (1 << bits - 1) - 0.5 - 0.5 * reaches.astype(jnp.float32)
