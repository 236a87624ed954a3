"""One bit a value: its sign, with a scale for each block."""

import functools
import operator
from dataclasses import dataclass

import jax.numpy as jnp
from jax import Array, lax

from gradreduce.compression._block_sums import SLABS, Blocks
from gradreduce.compression._patterns import TINY
from gradreduce.compression._rounding import Rounding
from gradreduce.compression._scaled_blocks import ScaledBlocks
from gradreduce.core.dtypes import from_bits, to_bits
from gradreduce.exchange import stored_on_cpu


class _Signs:
    bits = 1

    def encode(self, blocks: Blocks) -> tuple[Array, Array]:
        slabs = blocks.slabs()
        # One word holds both results, as XLA:CPU would make a pass over the leaf for each.
        sizes = to_bits(_root_mean_square(slabs).astype(jnp.bfloat16)).astype(jnp.uint32) << 16
        both = stored_on_cpu(sizes | _packed([x < 0 for x in slabs]))
        parts = from_bits(both >> 16 << 16, jnp.float32)
        largest = jnp.maximum(jnp.max(parts, axis=-2, keepdims=True), TINY)
        squares = SLABS * jnp.sum((parts / largest) ** 2, axis=-2, keepdims=True)
        scales = largest * jnp.sqrt(squares / jnp.maximum(blocks.live, 1))
        return both.astype(jnp.uint16), stored_on_cpu(scales)

    def decode(self, payload: tuple[Array, Array]) -> Array:
        words, scales = payload
        return jnp.where(_unpacked(words) == 1, -scales, scales)


class _PackedRounding(Rounding):
    """Sends each bit of the codes in words of its own."""

    def encode(self, blocks: Blocks) -> tuple[Array, Array]:
        codes, steps = super().encode(blocks)
        planes = codes[..., None, :, :] >> jnp.arange(self.bits, dtype=jnp.uint8)[:, None, None]
        words = _packed(jnp.split(planes & 1 == 1, SLABS, axis=-2))
        return stored_on_cpu(words.astype(jnp.uint16)), steps

    def decode(self, payload: tuple[Array, Array]) -> Array:
        words, steps = payload
        planes = [_unpacked(words[..., bit, :, :]) << bit for bit in range(self.bits)]
        return super().decode((functools.reduce(operator.or_, planes), steps))


@dataclass(frozen=True)
class OneBit(ScaledBlocks):
    """Sends signs and the root mean square of each 256 values, with error feedback. Named "1bit".

    Among more than two replicas, sums come back in three bits. With the mean magnitude as the
    scale, or signs on the way back, large gradients arrive so late that momentum diverges.
    """

    _codec = _Signs()
    _return_codec = _PackedRounding(bits=3)


def _root_mean_square(slabs: list[Array]) -> Array:
    # Squares leave float32's range long before the values do.
    slabs = [jnp.abs(x) for x in slabs]
    largest = jnp.clip(functools.reduce(jnp.maximum, slabs), TINY, 1 / TINY)
    inverse = 1 / largest
    squares = functools.reduce(operator.add, [(x * inverse) ** 2 for x in slabs])
    return largest * jnp.sqrt(squares / len(slabs))


def _packed(slabs: list[Array]) -> Array:
    bits = [jnp.where(is_set, jnp.uint32(1 << bit), 0) for bit, is_set in enumerate(slabs)]
    return functools.reduce(operator.or_, bits)


def _unpacked(words: Array) -> Array:
    shifts = jnp.arange(SLABS, dtype=jnp.uint16)[:, None, None]
    return lax.collapse((words[..., None, :, :] >> shifts) & 1, -3, -1)
