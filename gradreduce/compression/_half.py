"""No compression, and 16-bit floats."""

import math
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from gradreduce.compression._algorithm import Algorithm
from gradreduce.compression._block_sums import Blocks, block_layout, sum_blocks
from gradreduce.compression._custom import Compressor
from gradreduce.core.axis import Axis
from gradreduce.core.dtypes import widen
from gradreduce.core.row_tensor import RowTensor, map_values
from gradreduce.exchange import Exchange, Max, gather_rows, sum_exactly


@dataclass(frozen=True, repr=False)
class Uncompressed(Compressor, Algorithm):
    """Sends gradients as they are."""

    summable = True

    def compress(self, tensor: Array) -> tuple[Array, None]:
        return tensor, None

    def decompress(self, tensor: Array, ctx: Any) -> Array:
        return tensor

    def _applies_to(self, shape: tuple[int, ...]) -> bool:
        return False

    def _sum(self, grad: Array, state: Any, axis: Axis) -> Exchange[tuple[Array, Any]]:
        return (yield from sum_exactly(grad)), state

    def __repr__(self) -> str:
        return "Compression.none"


@dataclass(frozen=True, repr=False)
class Half(Compressor, Algorithm):
    """Sends gradients as float16 or bfloat16.

    `compress` is a plain cast. In the reducer, float16 leaves are also scaled to fit.
    """

    dtype: Any

    def compress(self, tensor: Array) -> tuple[Array, Any]:
        tensor = jnp.asarray(tensor)
        is_float = jnp.issubdtype(tensor.dtype, jnp.floating)
        return tensor.astype(self.dtype) if is_float else tensor, tensor.dtype

    def decompress(self, tensor: Array, ctx: Any) -> Array:
        return tensor.astype(ctx)

    def _sum(self, grad: Array, state: Any, axis: Axis) -> Exchange[tuple[Array, Any]]:
        layout = block_layout(grad.size, axis.size, longest=1, multiple=1)
        if layout.shards > 2 * grad.size:  # the shards would be mostly padding
            return (yield from sum_exactly(grad)), state
        cast = yield from self._fitted_cast(grad, terms=axis.size)
        return (yield from sum_blocks([grad], cast, cast, layout, axis)).total, state

    def _sum_table(self, table: Array, axis: Axis) -> Exchange[Array]:
        total, _ = yield from self._sum(widen(table), None, axis)
        return total

    def _gather_rows(self, rows: RowTensor, axis: Axis) -> Exchange[RowTensor]:
        rows = map_values(widen, rows)
        cast = yield from self._fitted_cast(rows.values, terms=1)
        gathered = yield from gather_rows(map_values(cast.narrow, rows), axis)
        return map_values(cast.decode, gathered)

    def _fitted_cast(self, x: Array, terms: int) -> Exchange["_ScaledCast"]:
        """Agrees on the power of two that puts a sum of `terms` values just inside the range."""
        if self.dtype == jnp.bfloat16:  # it has the range of float32
            return _ScaledCast(self.dtype, 1.0, 1.0)
        largest = jnp.max(jnp.abs(x), initial=0)  # a NaN that this drops survives the cast
        largest = yield Max(jnp.where(jnp.isfinite(largest), largest, 0))
        exponent = 15 - math.ceil(math.log2(terms)) - jnp.frexp(largest)[1]
        exponent = jnp.clip(exponent, -126, 126)
        return _ScaledCast(self.dtype, _power_of_two(exponent), _power_of_two(-exponent))

    def __repr__(self) -> str:
        return "Compression.bf16" if self.dtype == jnp.bfloat16 else "Compression.fp16"


@dataclass(frozen=True)
class _ScaledCast:
    dtype: Any
    scale: Array | float
    inverse: Array | float
    bits = 16

    def narrow(self, x: Array) -> Array:
        return (x * self.scale).astype(self.dtype)

    def encode(self, blocks: Blocks) -> Array:
        return self.narrow(blocks.values())

    def decode(self, payload: Array) -> Array:
        return payload.astype(jnp.float32) * self.inverse


def _power_of_two(exponent: Array) -> Array:
    # Built from its bits, as exp2 need not be exact.
    return lax.bitcast_convert_type((exponent.astype(jnp.int32) + 127) << 23, jnp.float32)
