"""One bit a value: its sign, with a scale for each block."""

from dataclasses import dataclass

import jax.numpy as jnp
from jax import Array

from gradreduce.compression._patterns import BlockCodec
from gradreduce.compression._scaled_blocks import ScaledBlocks

_WORD_BITS = 32


@dataclass(frozen=True)
class OneBit(ScaledBlocks):
    """Sends signs and each block's mean magnitude, with error feedback. Named "1bit".

    This is scaled sign compression (Karimireddy et al., 2019) in blocks of 512 values.
    """

    _bits = 1
    _block_length = 512

    def _codec(self) -> BlockCodec:
        return _Signs()


class _Signs:
    def encode(self, blocks: Array, live: Array) -> tuple[Array, Array]:
        scales = jnp.sum(jnp.abs(blocks), axis=1) / jnp.maximum(live, 1).astype(jnp.float32)
        negative = (blocks < 0).astype(jnp.uint32).reshape(len(blocks), _WORD_BITS, -1)
        words = negative[:, 0]
        for bit in range(1, _WORD_BITS):
            words |= negative[:, bit] << bit
        return words, scales

    def decode(self, payload: tuple[Array, Array]) -> Array:
        words, scales = payload
        bits = jnp.arange(_WORD_BITS, dtype=jnp.uint32)[:, None]
        negative = (words[:, None] >> bits) & 1 == 1
        scales = scales[:, None, None]
        return jnp.where(negative, -scales, scales).reshape(len(words), -1)
