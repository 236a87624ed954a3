"""The rule for one leaf."""

from typing import Any, Literal

import jax.numpy as jnp

from gradreduce.compression._algorithm import Algorithm
from gradreduce.compression._registry import Compression
from gradreduce.core.axis import Axis
from gradreduce.core.checks import refuse_derivative
from gradreduce.core.dtypes import widen
from gradreduce.core.row_tensor import RowTensor, map_values
from gradreduce.core.varying import sharded_like
from gradreduce.exchange import Exchange, divide, sum_exactly
from gradreduce.reducer._plan import LeafRule

SparseAsDense = bool | Literal["auto"]

_NO_DERIVATIVE = (
    "A compressed or sparse reduction cannot be differentiated. Reduce gradients after the last "
    "jax.grad, or use bprop.all_reduce inside the loss."
)


def _tensors_allreduce(
    leaf: Any, state: Any, rule: LeafRule, axis: Axis, divisor: int, sparse_as_dense: SparseAsDense
) -> Exchange[tuple[Any, Any]]:
    """Returns the sum of `leaf` over `divisor`, in the rule's dtype, and the compressor's state."""
    if not rule.is_shared:
        return leaf, state
    if rule.is_sparse:
        rows = map_values(lambda values: refuse_derivative(values, _NO_DERIVATIVE), leaf)
        total = yield from _sum_rows(rows, rule.algorithm, axis, sparse_as_dense)
    elif rule.algorithm is Compression.none:
        return (yield from sum_exactly(leaf, divisor)).astype(rule.dtype), state
    else:
        grad = refuse_derivative(widen(leaf), _NO_DERIVATIVE)
        # Compressors flatten the leaf, which needs it whole.
        total, state = yield from rule.algorithm._sum(sharded_like(grad, None), state, axis)
        total = sharded_like(total, leaf)
    return map_values(lambda x: divide(x, divisor).astype(rule.dtype), total), state


def _sum_rows(
    rows: RowTensor, algorithm: Algorithm, axis: Axis, sparse_as_dense: SparseAsDense
) -> Exchange[Any]:
    count = rows.dense_shape[0]
    if sparse_as_dense == "auto":
        sparse_as_dense = axis.size * len(rows.indices) >= 2 * count
    if not sparse_as_dense:
        return (yield from algorithm._gather_rows(rows, axis))
    table = yield from algorithm._sum_table(map_values(widen, rows).to_dense(), axis)
    return RowTensor.tree_unflatten(rows.dense_shape, (jnp.arange(count, dtype=jnp.int32), table))
