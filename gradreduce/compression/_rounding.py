"""Rounds each block to evenly spaced levels that just reach its largest magnitude."""

import functools
from dataclasses import dataclass

import jax.numpy as jnp
from jax import Array, lax

from gradreduce.compression._block_sums import Blocks
from gradreduce.compression._patterns import TINY
from gradreduce.exchange import stored_on_cpu


@dataclass(frozen=True)
class Rounding:
    """Its payload is codes below `2**bits - 1`, a byte each, and each block's step."""

    bits: int

    @property
    def _zero_code(self) -> int:
        return (1 << self.bits - 1) - 1

    def encode(self, blocks: Blocks) -> tuple[Array, Array]:
        largest = functools.reduce(jnp.maximum, map(jnp.abs, blocks.slabs()))
        # XLA:CPU's fast reduction can drop a NaN, but not an infinity.
        largest = stored_on_cpu(jnp.where(jnp.isnan(largest), jnp.inf, largest))
        steps = jnp.max(largest, axis=-2, keepdims=True) / self._zero_code
        scaled = blocks.values() * stored_on_cpu(jnp.where(steps >= TINY, 1 / steps, 0))
        # Adding 2**23 rounds to an integer in the low bits, which is faster than a cast.
        rounded = lax.bitcast_convert_type(scaled + (2**23 + self._zero_code), jnp.uint32)
        return stored_on_cpu(rounded.astype(jnp.uint8)), steps

    def decode(self, payload: tuple[Array, Array]) -> Array:
        codes, steps = payload
        return (codes.astype(jnp.float32) - self._zero_code) * steps
