"""Runs the 2-bit tiles on an NVIDIA GPU, with Mosaic GPU.

Each warpgroup takes one tile. Nothing is reused between threads, so the data goes straight from
global memory to registers and back, and no shared memory is needed.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from gradreduce.compression.kernels import _tiles
from gradreduce.compression.kernels._tiles import LANES, Ref, result_type
from gradreduce.compression.kernels.two_bit_xla import CODES_PER_WORD

_MOST_ROWS = 4  # four values a thread keep enough loads in flight, in few registers


def quantize(
    levels: Array, grad: Array, residual: Array, *, interpret: Any = False
) -> tuple[Array, Array]:
    rows = grad.shape[1]

    def two_bit_quantize(mine: Any, levels: Ref, grad: Ref, residual: Ref, packed: Ref) -> None:
        residual = residual.at[:, mine]
        _tiles.quantize(levels, grad.at[:, mine], residual, packed.at[mine], residual)

    kernel = _on_tiles(two_bit_quantize, (rows, LANES), jnp.int32, interpret)
    updated = jax.new_ref(residual, memory_space=plgpu.GMEM)
    return kernel(levels, grad, updated), jax.ref.freeze(updated)


def dequantize_sum(levels: Array, packed: Array, *, interpret: Any = False) -> tuple[Array]:
    def two_bit_dequantize_sum(mine: Any, levels: Ref, packed: Ref, total: Ref) -> None:
        _tiles.dequantize_sum(levels, packed.at[:, mine], total.at[:, mine])

    shape = (CODES_PER_WORD, *packed.shape[1:])
    kernel = _on_tiles(two_bit_dequantize_sum, shape, jnp.float32, interpret)
    return (kernel(levels, packed),)


def _on_tiles(
    body: Callable[..., None], shape: tuple[int, ...], dtype: Any, interpret: Any
) -> Callable[..., Array]:
    """A kernel whose `body` gets a slice of rows, then the operands, then the output.

    This is `plgpu.kernel` without its vmap rule, which in JAX 0.10 refuses in-place operands.
    """
    rows = shape[-2]
    tile = math.gcd(rows, _MOST_ROWS)  # nothing masks a ragged last tile

    def one_tile(*refs: Ref) -> None:
        body(pl.ds(lax.axis_index("tile") * tile, tile), *refs)

    kernel: Callable[..., Array] = pl.kernel(
        one_tile,
        out_type=result_type(shape, dtype),
        mesh=plgpu.Mesh(grid=(rows // tile,), grid_names=("tile",)),
        interpret=interpret,
        name=body.__name__,
    )
    return kernel
