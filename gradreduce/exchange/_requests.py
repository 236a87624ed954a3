"""The collectives that an exchange can ask for, and what each costs."""

import collections
import dataclasses
import math
from collections.abc import Generator, Sequence
from typing import Any, ClassVar, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from gradreduce.core.axis import Axis

Result = TypeVar("Result")

# Yields a request or a pytree of them, and is sent the results in the same structure.
Exchange: TypeAlias = Generator[Any, Any, Result]


@dataclasses.dataclass(frozen=True)
class Request:
    """A collective over each array of the pytree `arrays`. `axis` defaults to all replicas."""

    arrays: Any
    axis: Axis | None = None

    only_moves: ClassVar[bool] = False  # whether it can travel as bits, whatever its dtype
    has_parts: ClassVar[bool] = False  # whether its first axis holds a part for each replica

    @staticmethod
    def serve(x: Array, axis: Axis) -> Array:
        raise NotImplementedError

    @staticmethod
    def cost(nbytes: float, replicas: int) -> float:
        """The bytes that one replica sends for an operand of `nbytes`."""
        return 2 * nbytes * (replicas - 1) / replicas

    def nbytes(self) -> int:
        return nbytes_of(self.arrays)


class Sum(Request):
    """The sum over replicas, in the array's own dtype."""

    @staticmethod
    def serve(x: Array, axis: Axis) -> Array:
        return axis.sum(x)

    def nbytes(self) -> int:
        # Only for reports, which have no lowering to ask: a CPU sends these twice as wide.
        leaves = jax.tree.leaves(self.arrays) if jax.default_backend() == "cpu" else []
        widened = [x for x in leaves if jnp.dtype(x.dtype).name.startswith(("bfloat", "float8"))]
        return nbytes_of([self.arrays, widened])


class Verdict(Sum):
    """A sum of one number for each leaf, which is no part of the payloads that reports count."""

    def nbytes(self) -> int:
        return 0


class HalfSum(Request):
    """The float32 sum of 16-bit floats, which travel as 16 bits. Partial sums may be rounded."""

    @staticmethod
    def serve(x: Array, axis: Axis) -> Array:
        return axis.sum(x).astype(jnp.float32)


class Max(Request):
    """The largest value among the replicas."""

    @staticmethod
    def serve(x: Array, axis: Axis) -> Array:
        return axis.max(x)


class Gather(Request):
    """Every replica's array, stacked along a new first axis."""

    only_moves = True

    @staticmethod
    def serve(x: Array, axis: Axis) -> Array:
        return axis.gather(x)

    @staticmethod
    def cost(nbytes: float, replicas: int) -> float:
        return nbytes * (replicas - 1)


class AllToAll(Request):
    """Part i of the array goes to replica i; part j of the result came from replica j."""

    only_moves = has_parts = True

    @staticmethod
    def serve(x: Array, axis: Axis) -> Array:
        return axis.all_to_all(x)

    @staticmethod
    def cost(nbytes: float, replicas: int) -> float:
        return nbytes * (replicas - 1) / replicas


class SumScatter(Request):
    """Replica i gets the sum of everyone's part i."""

    has_parts = True
    cost = staticmethod(AllToAll.cost)

    @staticmethod
    def serve(x: Array, axis: Axis) -> Array:
        return axis.sum_scatter(x)[0]


def nbytes_of(arrays: Any) -> int:
    return sum(math.prod(x.shape) * x.dtype.itemsize for x in jax.tree.leaves(arrays))


def together(exchanges: Sequence[Exchange[Any]]) -> Exchange[list[Any]]:
    """Carries out the exchanges side by side, so that their requests share rounds."""
    results: dict[int, Any] = {}
    replies: dict[int, Any] = dict.fromkeys(range(len(exchanges)))
    while True:
        requests = {}
        for position, reply in replies.items():
            try:
                requests[position] = exchanges[position].send(reply)
            except StopIteration as finished:
                results[position] = finished.value
        if not requests:
            return [results[position] for position in range(len(exchanges))]
        replies = yield requests


def _changed(exchange: Exchange[Result], change: Any) -> Exchange[Result]:
    """`exchange`, with `change` applied to each of its requests."""
    reply = None
    while True:
        try:
            requests = exchange.send(reply)
        except StopIteration as finished:
            return finished.value  # type: ignore[no-any-return]
        reply = yield jax.tree.map(change, requests)


def over(axis: Axis, exchange: Exchange[Result]) -> Exchange[Result]:
    """`exchange` among the replicas of `axis` alone."""
    return _changed(exchange, lambda x: dataclasses.replace(x, axis=x.axis or axis))


def metered(exchange: Exchange[Any], axis: Axis) -> Exchange[dict[Any, float]]:
    """Carries out `exchange`, and returns the bytes that one replica sent over each mapped axis.

    A collective over several axes counts as if it ran over the last first, as a sum would.
    """
    sent: dict[Any, float] = collections.defaultdict(float)

    def count(request: Request) -> Request:
        own, nbytes = request.axis or axis, float(request.nbytes())
        for name in reversed(own.names):
            size = jax.lax.axis_size(name)
            sent[name] += request.cost(nbytes, size)
            nbytes = nbytes * size if isinstance(request, Gather) else nbytes / size
        return request

    yield from _changed(exchange, count)
    return sent
