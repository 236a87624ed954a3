"""2-bit kernels in plain XLA, with the word layout of `packing`.

A code's low bit means "positive threshold", its high bit "negative threshold", and both together
"not finite".
"""

import jax.numpy as jnp
from jax import Array, lax

from gradreduce.compression.kernels.packing import pack, unpack
from gradreduce.core.backend import by_platform, stored_on_cpu, sum_senders
from gradreduce.exchange import in_parts

CODES_PER_WORD = 16

# A CPU reads all sixteen runs at once more slowly than a few at a time.
_RUNS_A_PASS, _SMALLEST_IN_PASSES = 4, 2**20

Level = Array | float


def quantize(grad: Array, residual: Array, neg: Level, pos: Level) -> tuple[Array, Array]:
    """The packed codes and the next residual. Where the sum is not finite the residual stays."""

    def corrected(grad: Array, residual: Array) -> Array:
        # NaN where the sum is not finite. Adding the zero first also makes every loop round
        # alike: without it, some would fuse the product that made `grad` into the sum.
        return (grad + (grad + residual) * 0) + residual

    def unsent(pos: Level) -> Array:
        total = corrected(grad, residual)
        below = jnp.where(total > neg, total, total - neg)
        return jnp.where(total < pos, below, jnp.where(total >= pos, total - pos, residual))

    def at_once() -> tuple[Array, Array]:
        return pack(_codes(corrected(grad, residual).ravel(), neg, pos), 2), unsent(pos)

    def run_by_run() -> tuple[Array, Array]:
        grads, residuals = (in_parts(x.ravel(), CODES_PER_WORD) for x in (grad, residual))
        packed = jnp.zeros(grads.shape[1], jnp.uint32)
        for run in range(CODES_PER_WORD):
            packed |= _codes(corrected(grads[run], residuals[run]), neg, pos, 2 * run)
            if grad.size >= _SMALLEST_IN_PASSES and (run + 1) % _RUNS_A_PASS == 0:
                packed = stored_on_cpu(packed)
        # Always false. It orders the update after the packing, so that XLA:CPU can write over a
        # donated residual instead of copying it first.
        never = lax.population_count(packed[0]) > 32 if grad.size else False
        return packed, unsent(jnp.where(never, 0, jnp.float32(pos)))

    return by_platform(cpu=run_by_run, default=at_once)


def dequantize_sum(packed: Array, size: int, neg: Level, pos: Level) -> Array:
    """The flat sum of what the rows of `packed` stand for, NaN where a code says so."""
    shifts = 2 * jnp.arange(CODES_PER_WORD, dtype=jnp.uint32)[:, None]

    def count(words: Array) -> tuple[Array, Array, Array]:
        codes = (words >> shifts).astype(jnp.int32)
        return codes & 1, (codes >> 1) & 1, codes & (codes >> 1) & 1

    positives, negatives, not_finite = sum_senders(count, packed)
    total = jnp.where(not_finite > 0, jnp.nan, weigh(positives, negatives, neg, pos))
    return total.ravel()[:size]


def encode_rows(rows: Array, neg: Level, pos: Level) -> Array:
    """The words for each row by itself."""
    return pack(jnp.where(jnp.isfinite(rows), _codes(rows, neg, pos), 3), 2)


def sum_rows(stacked: Array, width: int, neg: Level, pos: Level) -> Array:
    """The sum of what several senders' finite rows stand for."""
    return weigh(*count_codes(stacked, width), neg, pos)


def count_codes(stacked: Array, width: int) -> tuple[Array, Array]:
    """How many senders gave the positive threshold, and how many the negative."""
    counts: tuple[Array, Array] = sum_senders(
        lambda codes: ((codes & 1).astype(jnp.int32), (codes >> 1).astype(jnp.int32)),
        unpack(stacked, 2, width),
    )
    return counts


def weigh(positives: Array, negatives: Array, neg: Level, pos: Level) -> Array:
    """The sum that counts of the two codes stand for."""

    def times(count: Array, level: Level) -> Array:
        # The select keeps a compiler from fusing one product into the sum, which rounds otherwise.
        return jnp.where(count > 0, count.astype(jnp.float32) * level, 0.0)

    apart = times(positives, pos) + times(negatives, neg)
    # Cancelling in integers makes equal and opposite levels give exactly zero.
    return jnp.where(neg == -pos, (positives - negatives).astype(jnp.float32) * pos, apart)


def _codes(total: Array, neg: Level, pos: Level, shift: int = 0) -> Array:
    """A NaN fails both comparisons, and so sets both bits."""
    low, high = jnp.uint32(1 << shift), jnp.uint32(2 << shift)
    return jnp.where(total < pos, 0, low) | jnp.where(total > neg, 0, high)
