"""Runs the 2-bit tiles on a TPU, or in the interpreter that every platform has."""

from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from gradreduce.compression.kernels import _tiles
from gradreduce.compression.kernels._tiles import LANES, result_type
from gradreduce.compression.kernels.two_bit_xla import CODES_PER_WORD

_SUBLANES = 8
# A block is 1 MiB. Three of them, double-buffered, fit the 16 MiB of VMEM that every TPU grants.
_BLOCK_ROWS = 2048
# A block holds at least eight rows from every sender, which makes 4 MiB for this many.
MOST_SENDERS = 1024

_LEVELS = pl.BlockSpec(memory_space=pltpu.SMEM)
_PARALLEL = pltpu.CompilerParams(dimension_semantics=("parallel",))


def quantize(
    levels: Array, grad: Array, residual: Array, *, interpret: Any = False
) -> tuple[Array, Array]:
    rows = grad.shape[1]
    tile = _tile_rows(rows, CODES_PER_WORD)
    values = _stack(CODES_PER_WORD, tile)
    packed, residual = pl.pallas_call(
        _tiles.quantize,
        out_shape=(
            result_type((rows, LANES), jnp.int32),
            result_type(grad.shape, jnp.float32),
        ),
        grid=(pl.cdiv(rows, tile),),
        in_specs=(_LEVELS, values, values),
        out_specs=(pl.BlockSpec((tile, LANES), lambda i: (i, 0)), values),
        input_output_aliases={2: 1},
        compiler_params=_PARALLEL,
        interpret=interpret,
        name="two_bit_quantize",
    )(levels, grad, residual)
    return packed, residual


def dequantize_sum(levels: Array, packed: Array, *, interpret: Any = False) -> tuple[Array]:
    senders, rows, _ = packed.shape
    tile = _tile_rows(rows, max(senders, CODES_PER_WORD))
    total: Array = pl.pallas_call(
        _tiles.dequantize_sum,
        out_shape=result_type((CODES_PER_WORD, rows, LANES), jnp.float32),
        grid=(pl.cdiv(rows, tile),),
        in_specs=(_LEVELS, _stack(senders, tile)),
        out_specs=_stack(CODES_PER_WORD, tile),
        compiler_params=_PARALLEL,
        interpret=interpret,
        name="two_bit_dequantize_sum",
    )(levels, packed)
    return (total,)


def _tile_rows(rows: int, depth: int) -> int:
    """The rows of a tile in a block of `depth` tiles. Pallas masks a ragged last block."""
    return min(rows, _SUBLANES * max(1, _BLOCK_ROWS // (depth * _SUBLANES)))


def _stack(depth: int, tile: int) -> pl.BlockSpec:
    return pl.BlockSpec((depth, tile, LANES), lambda i: (0, i, 0))
