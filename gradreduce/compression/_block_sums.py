"""Sums a leaf that is sent in blocks, each encoded by itself."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import jax.numpy as jnp
from jax import Array

from gradreduce.compression._patterns import ceil_div, padded_rows, sum_senders, unpadded
from gradreduce.core.axis import Axis
from gradreduce.exchange import Exchange, Gather, Shuffle

SLABS = 16


class Layout(NamedTuple):
    """A leaf as a stack of matrices, whose columns are the blocks.

    With a block down a column, every loop over a row is contiguous and so vectorises.
    """

    shards: int
    length: int
    blocks: int


class Blocks(NamedTuple):
    """A matrix, or a stack of them, that is given as a sum so that it need never be stored."""

    terms: Sequence[Array]
    live: Array  # for each column, how many of its elements are not padding

    def values(self) -> Array:
        return functools.reduce(operator.add, self.terms)

    def slabs(self) -> list[Array]:
        """The rows, in `SLABS` equal runs. Combining those elementwise is the fastest reduction."""
        parts = zip(*(jnp.split(term, SLABS, axis=-2) for term in self.terms), strict=True)
        return [functools.reduce(operator.add, terms) for terms in parts]


class BlockCodec(Protocol):
    """Encodes each column of a matrix by itself. Leading axes stay leading in the payload."""

    @property
    def bits(self) -> int:
        """For each value."""

    def encode(self, blocks: Blocks) -> Any: ...

    def decode(self, payload: Any) -> Array: ...


class BlockSum(NamedTuple):
    total: Array
    passed_on: Callable[[], Array]  # the part of `total` that this replica answers for
    gathered: Any  # the payloads that `total` was decoded from


def block_layout(size: int, replicas: int, longest: int, multiple: int) -> Layout:
    """The layout that holds `size` elements with little padding."""
    shards = replicas if _is_sharded(replicas) else 1
    blocks = ceil_div(size, shards * longest)
    return Layout(shards, multiple * ceil_div(size, shards * blocks * multiple), blocks)


def block_sum_cost(there: int, back: int, replicas: int) -> float:
    """The bytes that one replica sends in `sum_blocks`, given those of a shard each way."""
    return Gather.cost(there + back if _is_sharded(replicas) else there, replicas)


def sum_blocks(
    terms: Sequence[Array], codec: BlockCodec, return_codec: BlockCodec, layout: Layout, axis: Axis
) -> Exchange[BlockSum]:
    """Sums the sum of `terms` over the replicas in float32, sending it encoded.

    Two replicas swap payloads. More each own a shard: they receive it from everyone, add it up,
    and encode the sum for the way back, so the traffic does not grow with their number.
    """
    like = terms[0]
    if not _is_sharded(axis.size):
        blocks = Blocks([padded_rows(x, *layout[1:]) for x in terms], _live(like.size, layout, 0))
        payload = codec.encode(blocks)
        gathered = yield Gather(payload)
        total = unpadded(sum_senders(codec.decode, gathered), like)
        return BlockSum(total, lambda: unpadded(codec.decode(payload), like), gathered)

    shards, owner = jnp.arange(axis.size)[:, None, None], axis.index()
    blocks = Blocks([padded_rows(x, *layout) for x in terms], _live(like.size, layout, shards))
    payload = codec.encode(blocks)
    received = yield Shuffle(payload)
    live = _live(like.size, layout, owner)
    is_live = jnp.arange(layout.length)[:, None] < live
    shard = jnp.where(is_live, sum_senders(codec.decode, received), 0)
    reply = return_codec.encode(Blocks([shard], live))
    gathered = yield Gather(reply)

    def passed_on() -> Array:
        lost_on_return = jnp.where(shards == owner, shard - return_codec.decode(reply), 0)
        return unpadded(codec.decode(payload) - lost_on_return, like)

    return BlockSum(unpadded(return_codec.decode(gathered), like), passed_on, gathered)


def _live(size: int, layout: Layout, shard: Array | int) -> Array:
    whole_rows, rest = divmod(size, layout.blocks)
    rows = whole_rows + (jnp.arange(layout.blocks)[None] < rest)
    return jnp.clip(rows - shard * layout.length, 0, layout.length)


def _is_sharded(replicas: int) -> bool:
    return replicas > 2
