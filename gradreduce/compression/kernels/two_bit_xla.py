"""2-bit kernels in plain XLA.

A leaf of n elements fills W = ceil(n / 16) words. Word j holds element `k * W + j` in bits 2k and
2k + 1: the low bit means "positive threshold", the high bit "negative threshold", and both
together "not finite". Taking the sixteen from contiguous slabs lets the loops vectorise.
"""

import jax.numpy as jnp
from jax import Array, lax

from gradreduce.compression._patterns import ceil_div, padded_rows, sum_senders

CODES_PER_WORD = 16
LOW_BITS = 0x55555555

Level = Array | float


def word_count(size: int) -> int:
    return ceil_div(size, CODES_PER_WORD)


def quantize(grad: Array, residual: Array, neg: Level, pos: Level) -> tuple[Array, Array]:
    """The packed codes and the next residual. Where the sum is not finite the residual stays."""
    words = word_count(grad.size)
    grads, residuals = (padded_rows(x, CODES_PER_WORD, words) for x in (grad, residual))
    packed = _codes(corrected(grads[0], residuals[0]), neg, pos)
    for slab in range(1, CODES_PER_WORD):
        packed |= _codes(corrected(grads[slab], residuals[slab]), neg, pos) << (2 * slab)

    # Always false. Reading `packed` orders the update after the packing, so that XLA can write
    # over a donated residual instead of copying it first.
    never = lax.population_count(packed[0]) > 32 if words else False
    total = corrected(grad, residual)
    return packed, jnp.where(never | ~_is_finite(total), residual, unsent(total, neg, pos))


def corrected(grad: Array, residual: Array) -> Array:
    """Their sum, rounded alike in every loop that compares it with a threshold."""
    # Without the select, some loops would fuse the product that made `grad` into the sum.
    return jnp.where(jnp.isnan(grad), jnp.inf, grad) + residual


def unsent(total: Array, neg: Level, pos: Level) -> Array:
    return total - jnp.where(total >= pos, pos, jnp.where(total <= neg, neg, 0))


def dequantize_sum(packed: Array, size: int, neg: Level, pos: Level) -> Array:
    """The flat sum of what the rows of `packed` stand for, NaN where a code says so."""
    shifts = 2 * jnp.arange(CODES_PER_WORD, dtype=jnp.uint32)[:, None]

    def count(words: Array) -> tuple[Array, Array, Array]:
        codes = (words >> shifts).astype(jnp.int32)
        return codes & 1, (codes >> 1) & 1, codes & (codes >> 1) & 1

    positives, negatives, not_finite = sum_senders(count, packed)
    total = jnp.where(not_finite > 0, jnp.nan, weigh(positives, negatives, neg, pos))
    return total.ravel()[:size]


def weigh(positives: Array, negatives: Array, neg: Level, pos: Level) -> Array:
    """The sum that counts of the two codes stand for."""

    def times(count: Array, level: Level) -> Array:
        # The select keeps a compiler from fusing one product into the sum, which rounds otherwise.
        return jnp.where(count > 0, count.astype(jnp.float32) * level, 0.0)

    apart = times(positives, pos) + times(negatives, neg)
    # Cancelling in integers makes equal and opposite levels give exactly zero.
    return jnp.where(neg == -pos, (positives - negatives).astype(jnp.float32) * pos, apart)


def any_not_finite(packed: Array) -> Array:
    return jnp.any(packed & (packed >> 1) & LOW_BITS != 0)


def _codes(total: Array, neg: Level, pos: Level) -> Array:
    code = jnp.uint32
    finite = jnp.where(total >= pos, code(1), jnp.where(total <= neg, code(2), code(0)))
    return jnp.where(_is_finite(total), finite, code(3))


def _is_finite(x: Array) -> Array:
    return jnp.abs(x) < jnp.inf
