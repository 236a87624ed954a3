"""The ways in which values and payloads travel to be summed."""

from collections.abc import Callable
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from jax import Array, lax

from gradreduce.core.axis import Axis
from gradreduce.core.dtypes import widen
from gradreduce.core.row_tensor import RowTensor, with_parts
from gradreduce.exchange._requests import AllToAll, Exchange, Gather, Sum, nbytes_of


def divide(x: Array, divisor: int) -> Array:
    """`x / divisor` in the dtype of `x`. Integers truncate toward zero."""
    if divisor == 1:
        return x
    if jnp.issubdtype(x.dtype, jnp.inexact):
        return (widen(x) * (1 / divisor)).astype(x.dtype)
    return _truncated(*jnp.divmod(widen(x), divisor)).astype(x.dtype)


def sum_exactly(x: Array, divisor: int = 1) -> Exchange[Array]:
    """The sum over replicas, taken in 32 bits or more, over `divisor`, in the dtype of `x`."""
    if divisor == 1 or x.dtype.itemsize < 4 or jnp.issubdtype(x.dtype, jnp.inexact):
        total = yield Sum(widen(x))
        return divide(total, divisor).astype(x.dtype)
    # A mean of wide integers fits their dtype even where their sum does not.
    quotients, remainders = yield Sum(jnp.divmod(x, divisor))
    carry, remainder = jnp.divmod(remainders, divisor)
    return _truncated(quotients + carry, remainder)


def _truncated(floor: Array, remainder: Array) -> Array:
    return floor + ((floor < 0) & (remainder != 0)).astype(floor.dtype)


def gather_rows(rows: RowTensor, axis: Axis) -> Exchange[RowTensor]:
    """Every replica's rows, in replica order."""
    indices, values = yield Gather((rows.indices, rows.values))
    count = axis.size * rows.indices.shape[0]
    return with_parts(
        rows, indices=indices.reshape(count), values=values.reshape(count, *rows.values.shape[1:])
    )


def in_parts(x: Array, count: int) -> Array:
    """`x` cut along its first axis into `count` equal parts, the last filled up with zeros."""
    if missing := -len(x) % count:
        x = jnp.pad(x, [(0, missing)] + [(0, 0)] * (x.ndim - 1))
    return x.reshape(count, len(x) // count, *x.shape[1:])


def own_part(x: Array, dimension: int | None, axis: Axis) -> Array:
    """This replica's equal part of `x` along `dimension`; with None, all of it."""
    if dimension is None:
        return x
    length = x.shape[dimension] // axis.size
    return lax.dynamic_slice_in_dim(x, axis.index() * length, length, dimension)


class RowCodec(Protocol):
    """What a route needs of a codec. Each array of a payload has a row for each row of values."""

    def add(self, stacked: Any) -> Array:
        """The sum of the values that several senders' payloads stand for."""

    def reply(self, stacked: Any) -> tuple[Any, Array | None]:
        """A payload for that sum, and what it loses of it, if anything."""

    def read_reply(self, reply: Any) -> Array:
        """The values that a reply stands for."""


# Gives the sum, and what was lost on its way back from this replica.
Route = Callable[[Any, RowCodec, Axis], Exchange[tuple[Array, Array | None]]]


def choose_route(payload: Any, codec: RowCodec, replicas: int) -> tuple[Route, float]:
    """The route on which payloads of this shape send the fewest bytes, and those bytes."""

    def reply(payload: Any) -> Any:
        return codec.reply(_parts(payload, replicas))[0]

    rows = len(jax.tree.leaves(payload)[0])
    there = nbytes_of(payload) / rows * -(-rows // replicas)
    halves = there + nbytes_of(jax.eval_shape(reply, payload))
    route, nbytes = min((_gather, nbytes_of(payload)), (_two_halves, halves), key=lambda x: x[1])
    return route, Gather.cost(nbytes, replicas)


def scatter_encoded(payload: Any, axis: Axis) -> Exchange[Any]:
    """The first half of a sum: every sender's payload for this replica's share of the rows."""
    return (yield AllToAll(_parts(payload, axis.size)))


def _two_halves(payload: Any, codec: RowCodec, axis: Axis) -> Exchange[tuple[Array, Array | None]]:
    """Each replica sums a share of the rows, so the traffic does not grow with their number."""
    rows = len(jax.tree.leaves(payload)[0])
    reply, lost = codec.reply((yield from scatter_encoded(payload, axis)))
    replies = yield Gather(reply)
    total = codec.read_reply(jax.tree.map(lambda x: lax.collapse(x, 0, 2)[:rows], replies))
    if lost is not None:
        is_own = jnp.arange(axis.size)[:, None, None] == axis.index()
        lost = lax.collapse(jnp.where(is_own, lost, 0), 0, 2)[:rows]
    return total, lost


def _gather(payload: Any, codec: RowCodec, axis: Axis) -> Exchange[tuple[Array, Array | None]]:
    return codec.add((yield Gather(payload))), None


def _parts(payload: Any, count: int) -> Any:
    return jax.tree.map(lambda x: in_parts(x, count), payload)
