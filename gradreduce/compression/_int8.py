"""Eight bits a value, with a scale for each block."""

from dataclasses import dataclass

import jax.numpy as jnp
from jax import Array

from gradreduce.compression._patterns import BlockCodec
from gradreduce.compression._scaled_blocks import ScaledBlocks

_LARGEST_CODE = 127


@dataclass(frozen=True)
class Int8(ScaledBlocks):
    """Rounds each block of 256 values to 255 levels, with error feedback. Named "int8"."""

    _bits = 8
    _block_length = 256

    def _codec(self) -> BlockCodec:
        return _Rounding()


class _Rounding:
    def encode(self, blocks: Array, live: Array) -> tuple[Array, Array]:
        # XLA:CPU's fast maximum can drop a NaN, but not an infinity.
        magnitudes = jnp.where(jnp.isnan(blocks), jnp.inf, jnp.abs(blocks))
        steps = jnp.max(magnitudes, axis=1) / _LARGEST_CODE
        inverse = jnp.where(steps > 0, 1 / steps, 0)
        return jnp.round(blocks * inverse[:, None]).astype(jnp.int8), steps

    def decode(self, payload: tuple[Array, Array]) -> Array:
        codes, steps = payload
        return codes.astype(jnp.float32) * steps[:, None]
