"""Uncompressed sums and their scaling, shared by the reducer and the backward rules."""

import jax.numpy as jnp
from jax import Array

from gradreduce.core.axis import Axis
from gradreduce.core.dtypes import widen
from gradreduce.core.row_tensor import RowTensor, with_parts
from gradreduce.exchange._requests import Exchange, Gather, Sum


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
