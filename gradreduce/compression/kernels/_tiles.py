"""What the 2-bit Pallas kernels do to one tile, on every platform.

A tile of words has the shape `(rows, LANES)`. The values that they hold, and the words of several
senders, are stacks of such tiles. Words are int32 here, which both compilers support best.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct, lax
from jax.sharding import ManualAxisType

from gradreduce.compression.kernels.two_bit_xla import CODES_PER_WORD, weigh

LANES = 128  # the width of a TPU register, and the threads of a GPU warpgroup

Ref = Any  # Pallas has no public type that covers references and their slices


def quantize(levels: Ref, grad: Ref, residual: Ref, packed: Ref, next_residual: Ref) -> None:
    """Writes the words and the next residual. `residual` and `next_residual` may be one."""
    neg, pos = _spread(levels, packed)

    def slab_codes(slab: int) -> Array:
        before = residual[slab]
        total = grad[slab] + before
        finite, high, low = jnp.abs(total) < jnp.inf, total >= pos, total <= neg
        sent = jnp.where(high, pos, jnp.where(low, neg, 0))
        next_residual[slab] = jnp.where(finite, total - sent, before)
        code = jnp.int32
        codes = jnp.where(high, code(1), jnp.where(low, code(2), code(0)))
        return jnp.where(finite, codes, code(3))

    def add_slab(slab: int, words: Array) -> Array:
        return words | (slab_codes(slab) << (2 * slab))

    packed[...] = lax.fori_loop(1, CODES_PER_WORD, add_slab, slab_codes(0))


def dequantize_sum(levels: Ref, packed: Ref, total: Ref) -> None:
    """Counts the senders' codes one slab at a time, so registers do not grow with their number."""
    neg, pos = _spread(levels, total)
    senders = packed.shape[0]

    def write_slab(slab: int, _: None) -> None:
        def count(sender: int) -> tuple[Array, Array, Array]:
            codes = packed[sender] >> (2 * slab)
            positive, negative = codes & 1, (codes >> 1) & 1
            return positive, negative, positive & negative

        def add_sender(sender: int, counts: Any) -> Any:
            return jax.tree.map(lax.add, counts, count(sender))

        positives, negatives, not_finite = lax.fori_loop(1, senders, add_sender, count(0))
        total[slab] = jnp.where(not_finite > 0, jnp.nan, weigh(positives, negatives, neg, pos))

    lax.fori_loop(0, CODES_PER_WORD, write_slab, None)


def _spread(levels: Ref, like: Ref) -> tuple[Array, Array]:
    """The two thresholds as tiles: Mosaic GPU cannot select between tiles on a scalar."""
    shape = like.shape[-2:]
    return jnp.full(shape, levels[0]), jnp.full(shape, levels[1])


def result_type(shape: tuple[int, ...], dtype: Any) -> ShapeDtypeStruct:
    """A kernel's output. Under checked shard_map, Pallas must be told that it does not vary."""
    unvarying = ManualAxisType()
    return ShapeDtypeStruct(shape, dtype, manual_axis_type=unvarying)
