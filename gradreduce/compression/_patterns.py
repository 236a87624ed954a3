"""Ways to sum values that cannot be added in their encoded form."""

import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import Array, lax

from gradreduce.axis import Axis
from gradreduce.exchange import Exchange, Gather, Shuffle

_MOST_UNROLLED = 4


def sum_senders(decode: Callable[[Any], Any], stacked: Any) -> Any:
    """Adds up each sender's decoded payload, in replica order so that all get the same bits."""

    def sender(index: int | slice) -> Any:
        return jax.tree.map(lambda x: x[index], stacked)

    def add(total: Any, payload: Any) -> Any:
        return jax.tree.map(operator.add, total, decode(payload))

    senders = jax.tree.leaves(stacked)[0].shape[0]
    first = decode(sender(0))
    if senders <= _MOST_UNROLLED:
        return functools.reduce(add, map(sender, range(1, senders)), first)
    return lax.scan(lambda total, x: (add(total, x), None), first, sender(slice(1, None)))[0]


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def padded_rows(x: Array, rows: int, width: int) -> Array:
    """The elements of `x`, followed by zeros, in the shape `(rows, width)`."""
    missing = rows * width - x.size
    return (jnp.pad(x.ravel(), (0, missing)) if missing else x).reshape(rows, width)


def unpadded(x: Array, like: Array) -> Array:
    """Undoes `padded_rows`."""
    return x.ravel()[: like.size].reshape(like.shape)


class BlockCodec(Protocol):
    """Encodes the rows of a matrix, each by itself, as arrays with one entry a row."""

    def encode(self, blocks: Array, live: Array) -> Any:
        """`live` counts the leading elements of each row that are not padding."""

    def decode(self, payload: Any) -> Array: ...


class BlockSum(NamedTuple):
    total: Array
    error: Array  # what this replica failed to pass on
    gathered: Any  # the payloads that `total` was decoded from


def block_layout(size: int, replicas: int, longest: int, multiple: int) -> tuple[int, int]:
    """The number and length of the blocks that hold `size` elements with little padding."""
    shards = replicas if _is_sharded(replicas) else 1
    count = shards * ceil_div(size, shards * longest)
    return count, multiple * ceil_div(size, count * multiple)


def block_sum_cost(payload_bytes: int, replicas: int) -> float:
    """The bytes that one replica sends in `sum_blocks`."""
    if _is_sharded(replicas):
        return Shuffle.cost(payload_bytes, replicas) + Gather.cost(
            payload_bytes / replicas, replicas
        )
    return Gather.cost(payload_bytes, replicas)


def sum_blocks(
    x: Array, codec: BlockCodec, layout: tuple[int, int], axis: Axis
) -> Exchange[BlockSum]:
    """Sums `x` over the replicas in float32, sending it encoded.

    Two replicas swap payloads. More each own a shard: they receive it from everyone, add it up,
    and encode the sum for the way back, so the traffic does not grow with their number.
    """
    count, length = layout
    blocks = padded_rows(x, count, length)
    live = jnp.clip(x.size - length * jnp.arange(count), 0, length)
    payload = codec.encode(blocks, live)
    error = blocks - codec.decode(payload)
    if not _is_sharded(axis.size):
        gathered = yield Gather(payload)
        return BlockSum(
            unpadded(sum_senders(codec.decode, gathered), x), unpadded(error, x), gathered
        )

    def by_owner(part: Array) -> Array:
        return part.reshape(axis.size, count // axis.size, *part.shape[1:])

    received = yield Shuffle(jax.tree.map(by_owner, payload))
    owner = axis.index()
    live = by_owner(live)[owner]
    shard = jnp.where(jnp.arange(length) < live[:, None], sum_senders(codec.decode, received), 0)
    reply = codec.encode(shard, live)
    gathered = yield Gather(reply)
    total = codec.decode(jax.tree.map(lambda part: lax.collapse(part, 0, 2), gathered))
    is_owned = (jnp.arange(axis.size) == owner)[:, None, None]
    error = by_owner(error) + jnp.where(is_owned, shard - codec.decode(reply), 0)
    return BlockSum(unpadded(total, x), unpadded(error, x), gathered)


def _is_sharded(replicas: int) -> bool:
    return replicas > 2
