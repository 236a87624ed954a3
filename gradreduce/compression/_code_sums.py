"""Sums 2-bit codes over many replicas without unpacking them.

A word's codes are spread over several "planes", leaving each enough room for a sum over all
replicas. Adding planes as plain integers then adds every field at once.
"""

from dataclasses import dataclass

import jax.numpy as jnp
from jax import Array

from gradreduce.compression._patterns import ceil_div, padded_rows, sum_senders
from gradreduce.compression.kernels.two_bit_xla import CODES_PER_WORD, LOW_BITS, Level, weigh
from gradreduce.core.axis import Axis
from gradreduce.exchange import Exchange, Gather, Shuffle, Sum


@dataclass(frozen=True)
class CodeSums:
    """With `symmetric` levels one sum, of 0, 1 or 2 a replica, replaces the two counts."""

    replicas: int
    symmetric: bool

    @property
    def _field_bits(self) -> int:
        largest = self.replicas * (2 if self.symmetric else 1)
        return next(bits for bits in (2, 4, 8, 16, 32) if largest < 2**bits)

    @property
    def _planes(self) -> int:
        return self._field_bits // 2 if self.symmetric else self._field_bits

    def cost(self, words: int) -> float:
        """The bytes that one replica sends for a leaf of `words`."""
        return min(self._sharded_cost(words), self._all_reduce_cost(words))

    def _sharded_cost(self, words: int) -> float:
        shard = 4 * ceil_div(words, self.replicas)
        return Gather.cost(shard * (1 + self._planes), self.replicas)

    def _all_reduce_cost(self, words: int) -> float:
        return Sum.cost(4 * words * self._planes, self.replicas)

    def exchange(self, packed: Array, axis: Axis, flag: object) -> Exchange[tuple[Array, Array]]:
        """The summed planes, and the answer to the request `flag`, which rides along."""
        words = len(packed)
        if self._all_reduce_cost(words) <= self._sharded_cost(words):
            planes, answer = yield Sum(self._spread(packed)), flag
            return planes, answer
        shards = padded_rows(packed, axis.size, ceil_div(words, axis.size))
        received, answer = yield Shuffle(shards), flag
        gathered = yield Gather(sum_senders(self._spread, received))
        return gathered.swapaxes(0, 1).reshape(self._planes, -1)[:, :words], answer

    def decode(self, planes: Array, size: int, neg: Level, pos: Level) -> Array:
        """The flat sum that the planes stand for."""
        bits = self._field_bits
        shifts = jnp.arange(0, 32, bits, dtype=jnp.uint32)[:, None, None]
        fields = ((planes >> shifts) & jnp.uint32(2**bits - 1)).astype(jnp.int32)
        if self.symmetric:
            total = (fields - self.replicas).astype(jnp.float32) * pos
        else:
            counts = fields.reshape(CODES_PER_WORD, 2, -1)
            total = weigh(counts[:, 0], counts[:, 1], neg, pos)
        return jnp.ravel(total)[:size]

    def _spread(self, packed: Array) -> Array:
        step = 2 if self.symmetric else 1
        if self.symmetric:
            packed = (packed & LOW_BITS) + (~packed >> 1 & LOW_BITS)
        mask = sum((2**step - 1) << shift for shift in range(0, 32, self._field_bits))
        shifts = step * jnp.arange(self._planes, dtype=jnp.uint32)[:, None]
        return jnp.bitwise_and(packed >> shifts, jnp.uint32(mask))
