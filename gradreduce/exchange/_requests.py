"""The collectives that an exchange can ask for, and what each costs."""

import math
from collections.abc import Generator
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

import jax
import jax.numpy as jnp

Result = TypeVar("Result")

# Yields a request or a tuple of them, and is sent the results in the same structure.
Exchange: TypeAlias = Generator[Any, Any, Result]


@dataclass(frozen=True)
class Request:
    """A collective over each array of the pytree `arrays`."""

    arrays: Any

    def nbytes(self) -> int:
        return nbytes_of(self.arrays)

    @staticmethod
    def cost(nbytes: float, replicas: int) -> float:
        """The bytes that one replica sends for an operand of `nbytes`."""
        raise NotImplementedError


class Sum(Request):
    """The sum over replicas, in the array's own dtype."""

    def nbytes(self) -> int:
        # XLA:CPU sums bfloat16 as float32 and float8 as float16, and sends them so.
        widened = [
            x
            for x in jax.tree.leaves(self.arrays)
            if jnp.dtype(x.dtype).name.startswith(("bfloat", "float8"))
        ]
        return super().nbytes() + (nbytes_of(widened) if jax.default_backend() == "cpu" else 0)

    @staticmethod
    def cost(nbytes: float, replicas: int) -> float:
        return 2 * nbytes * (replicas - 1) / replicas


class Max(Request):
    """The largest value among the replicas."""

    cost = staticmethod(Sum.cost)


class Gather(Request):
    """Every replica's array, stacked along a new first axis."""

    @staticmethod
    def cost(nbytes: float, replicas: int) -> float:
        return nbytes * (replicas - 1)


class Shuffle(Request):
    """Row i of the array goes to replica i; row j of the result came from replica j."""

    @staticmethod
    def cost(nbytes: float, replicas: int) -> float:
        return nbytes * (replicas - 1) / replicas


def nbytes_of(arrays: Any) -> int:
    return sum(math.prod(x.shape) * x.dtype.itemsize for x in jax.tree.leaves(arrays))


def metered(exchange: Exchange[Any], replicas: int) -> Exchange[float]:
    """Carries out `exchange` and returns the bytes that one replica sent for it."""
    sent, reply = 0.0, None
    while True:
        try:
            requests = exchange.send(reply)
        except StopIteration:
            return sent
        for request in jax.tree.leaves(requests):
            sent += request.cost(request.nbytes(), replicas)
        reply = yield requests
