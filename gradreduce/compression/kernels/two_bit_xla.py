"""2-bit kernels in plain XLA.

A leaf of n elements fills W = ceil(n / 16) words. Word j holds element `k * W + j` in bits 2k and
2k + 1: the low bit means "positive threshold", the high bit "negative threshold", and both
together "not finite". Taking the sixteen from contiguous slabs lets the loops vectorise.
"""

import jax.numpy as jnp
from jax import Array, lax

from gradreduce.compression._patterns import ceil_div, padded_rows, sum_senders
from gradreduce.exchange import stored_on_cpu

CODES_PER_WORD = 16
LOW_BITS = 0x55555555

# A CPU reads all sixteen slabs at once more slowly than a few at a time.
_SLABS_A_PASS, _SMALLEST_IN_PASSES = 4, 2**20

Level = Array | float


def word_count(size: int) -> int:
    return ceil_div(size, CODES_PER_WORD)


def quantize(grad: Array, residual: Array, neg: Level, pos: Level) -> tuple[Array, Array]:
    """The packed codes and the next residual. Where the sum is not finite the residual stays."""
    words = word_count(grad.size)
    grads, residuals = (padded_rows(x, CODES_PER_WORD, words) for x in (grad, residual))
    packed = jnp.zeros(words, jnp.uint32)
    for slab in range(CODES_PER_WORD):
        packed |= _codes(corrected(grads[slab], residuals[slab]), neg, pos, 2 * slab)
        if grad.size >= _SMALLEST_IN_PASSES and (slab + 1) % _SLABS_A_PASS == 0:
            packed = stored_on_cpu(packed)

    # Always false. Reading `packed` orders the update after the packing, so that XLA can write
    # over a donated residual instead of copying it first.
    never = lax.population_count(packed[0]) > 32 if words else False
    total = corrected(grad, residual)
    below = jnp.where(total > neg, total, total - neg)
    above_or_nan = jnp.where(total >= pos, total - pos, residual)
    return packed, jnp.where(total < jnp.where(never, 0, pos), below, above_or_nan)


def corrected(grad: Array, residual: Array) -> Array:
    """Their sum, or NaN where that is not finite."""
    # Adding the zero first also makes every loop round alike: without it, some would fuse the
    # product that made `grad` into the sum.
    zero_or_nan = (grad + residual) * 0
    return (grad + zero_or_nan) + residual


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


def _codes(total: Array, neg: Level, pos: Level, shift: int) -> Array:
    """A NaN fails both comparisons, and so sets both bits."""
    low, high = jnp.uint32(1 << shift), jnp.uint32(2 << shift)
    return jnp.where(total < pos, 0, low) | jnp.where(total > neg, 0, high)
