"""Packs the small codes of each row into words.

With k codes to a word, a row of n codes fills W = ceil(n / k) words, and word j holds code
`i * W + j` as its i-th lowest. Taking the k from contiguous runs lets the loops vectorise.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from gradreduce.core.backend import stored_on_cpu


def word_count(codes: int, bits: int, word: Any = jnp.uint32) -> int:
    return -(-codes // len(_shifts(bits, word)))


def pack(codes: Array, bits: int, word: Any = jnp.uint32) -> Array:
    if bits == np.iinfo(word).bits:
        return codes.astype(word)
    *leading, width = codes.shape
    shifts, words = _shifts(bits, word), word_count(width, bits, word)
    if missing := len(shifts) * words - width:
        codes = jnp.pad(codes, [(0, 0)] * len(leading) + [(0, missing)])
    runs = codes.reshape(*leading, len(shifts), words).astype(word)
    packed: Array = (runs << shifts).sum(-2, dtype=word)
    return packed


def unpack(words: Array, bits: int, width: int) -> Array:
    """The codes as uint8, or as uint32 if they have more than eight bits."""
    if bits == 8 * words.dtype.itemsize:
        return words
    runs = (words[..., None, :] >> _shifts(bits, words.dtype)) & (2**bits - 1)
    # Fused with the reshape, its consumers would not vectorise.
    runs = stored_on_cpu(runs.astype(jnp.uint8) if bits <= 8 else runs)
    return lax.collapse(runs, runs.ndim - 2)[..., :width]


def _shifts(bits: int, word: Any) -> Any:
    return np.arange(0, np.iinfo(word).bits - bits + 1, bits, dtype=word)[:, None]
