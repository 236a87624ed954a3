"""Uncompressed sums and their scaling, shared by the reducer and the backward rules."""

from collections.abc import Callable
from typing import TypeVar

import jax.numpy as jnp
from jax import Array

from gradreduce.axis import Axis
from gradreduce.exchange._requests import Exchange, Gather, Sum
from gradreduce.row_tensor import RowTensor, summing_dtype, with_parts

Leaf = TypeVar("Leaf", Array, RowTensor)


def map_values(function: Callable[[Array], Array], leaf: Leaf) -> Leaf:
    """Applies `function` to an array, or to a RowTensor's values and never its indices."""
    if isinstance(leaf, RowTensor):
        return with_parts(leaf, values=function(leaf.values))
    return function(leaf)


def widen(x: Array) -> Array:
    return x.astype(summing_dtype(x.dtype))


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


def gather_rows(rows: RowTensor, axis: Axis) -> Exchange[RowTensor]:
    """Every replica's rows, in replica order."""
    indices, values = yield Gather((rows.indices, rows.values))
    count = axis.size * rows.indices.shape[0]
    return with_parts(
        rows, indices=indices.reshape(count), values=values.reshape(count, *rows.values.shape[1:])
    )


def _truncated(floor: Array, remainder: Array) -> Array:
    return floor + ((floor < 0) & (remainder != 0)).astype(floor.dtype)
