"""Steps that several compressors share."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

TINY = 2.0**-126  # the smallest normal float32
_MOST_UNROLLED = 4


def sum_senders(
    decode: Callable[[Any], Any], stacked: Any, add_to: Callable[[Any, Any], Any] | None = None
) -> Any:
    """Adds up each sender's decoded payload, in replica order so that all get the same bits.

    `add_to(total, payload)` is for payloads that can be added faster than decoded.
    """

    def sender(index: int | slice) -> Any:
        return jax.tree.map(lambda x: x[index], stacked)

    def add(total: Any, payload: Any) -> Any:
        if add_to is not None:
            return add_to(total, payload)
        return jax.tree.map(operator.add, total, decode(payload))

    senders = jax.tree.leaves(stacked)[0].shape[0]
    first = decode(sender(0))
    if senders <= _MOST_UNROLLED:
        return functools.reduce(add, map(sender, range(1, senders)), first)
    return lax.scan(lambda total, x: (add(total, x), None), first, sender(slice(1, None)))[0]


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def padded_rows(x: Array, *shape: int) -> Array:
    """The elements of `x`, followed by zeros, in `shape`."""
    missing = math.prod(shape) - x.size
    return (jnp.pad(x.ravel(), (0, missing)) if missing else x).reshape(shape)


def unpadded(x: Array, like: Array) -> Array:
    """Undoes `padded_rows`."""
    return x.ravel()[: like.size].reshape(like.shape)
