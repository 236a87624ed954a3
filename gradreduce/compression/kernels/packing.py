"""Packs the small codes of each row into uint32 words.

With k codes to a word, a row of n codes fills W = ceil(n / k) words, and word j holds code
`i * W + j` as its i-th lowest. Taking the k from contiguous runs lets the loops vectorise.
"""

import jax.numpy as jnp
from jax import Array, lax

from gradreduce.core.backend import stored_on_cpu


def word_count(codes: int, bits: int) -> int:
    return -(-codes // (32 // bits))


def pack(codes: Array, bits: int) -> Array:
    *leading, width = codes.shape
    each, words = 32 // bits, word_count(width, bits)
    if missing := each * words - width:
        codes = jnp.pad(codes, [(0, 0)] * len(leading) + [(0, missing)])
    runs = codes.reshape(*leading, each, words).astype(jnp.uint32)
    return (runs << _shifts(bits)).sum(-2, dtype=jnp.uint32)


def unpack(words: Array, bits: int, width: int) -> Array:
    """The codes as uint8, or as uint32 if they have more than eight bits."""
    runs = (words[..., None, :] >> _shifts(bits)) & jnp.uint32(2**bits - 1)
    # Fused with the reshape, its consumers would not vectorise.
    runs = stored_on_cpu(runs.astype(jnp.uint8) if bits <= 8 else runs)
    return lax.collapse(runs, runs.ndim - 2)[..., :width]


def _shifts(bits: int) -> Array:
    return bits * jnp.arange(32 // bits, dtype=jnp.uint32)[:, None]
