"""Weights, and the buffers in which micro-steps add up."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from gradreduce.core.dtypes import summing_dtype, widen
from gradreduce.core.row_tensor import in_range, is_rows, map_values, with_parts
from gradreduce.core.varying import sharded_like
from gradreduce.reducer._plan import LeafRule


def weight_dtype(rules: Sequence[LeafRule]) -> Any:
    is_double = any(rule.dtype in (jnp.float64, jnp.complex128) for rule in rules)
    return jnp.float64 if is_double else jnp.float32


def weighted(leaf: Any, weight: Array) -> Any:
    """`weight * leaf`, widened. A weight of zero gives zeros, even from NaN."""

    def scale(x: Array) -> Array:
        x = widen(x)
        return jnp.where(weight == 0, 0, x * weight.astype(x.dtype))

    return map_values(scale, leaf)


def share(part: Array | float, total: Array) -> Array:
    """`part / total`, or zero where the total is."""
    return jnp.where(total == 0, 0, part / total)


def empty_buffer(like: Any, steps: int) -> Any:
    dtype = summing_dtype(like.dtype)
    if not is_rows(like):
        zeros = jnp.zeros(like.shape, dtype)
        # Only a traced leaf's sharding is sure to be that of one replica's gradient.
        return sharded_like(zeros, like) if isinstance(like, jax.core.Tracer) else zeros
    capacity = steps * like.indices.shape[0]
    return with_parts(
        like,
        indices=jnp.full(capacity, like.dense_shape[0], jnp.int32),
        values=jnp.zeros((capacity, *like.dense_shape[1:]), dtype),
    )


def added(buffer: Any, leaf: Any, micro_step: Array, steps: int) -> Any:
    if not is_rows(leaf):
        return buffer + leaf.astype(buffer.dtype)
    start = micro_step * (len(buffer.indices) // steps)
    return jax.tree.map(
        lambda whole, part: lax.dynamic_update_slice_in_dim(
            whole, part.astype(whole.dtype), start, axis=0
        ),
        buffer,
        in_range(leaf),
    )
