"""Turns leaves and their rules into groups of exchanges."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, Literal

import jax.numpy as jnp

from gradreduce.compression._base import Leaf, Outcome, parts_of
from gradreduce.compression._guarantees import sum_compressed
from gradreduce.compression._registry import Compression
from gradreduce.compression._two_levels import sum_in_two_levels
from gradreduce.core.axis import Axis
from gradreduce.core.checks import refuse_derivative
from gradreduce.core.dtypes import widen
from gradreduce.core.row_tensor import RowTensor, index_dtype, map_values
from gradreduce.core.varying import sharded_like
from gradreduce.exchange import Exchange, SumScatter, backward_order, divide, fill, sum_exactly
from gradreduce.reducer._plan import LeafRule, Plan

SparseAsDense = bool | Literal["auto"]
Unit = list[int]  # the positions of the leaves that one exchange sums

_NO_DERIVATIVE = (
    "A compressed or sparse reduction cannot be differentiated. Reduce gradients after the last "
    "jax.grad, or use bprop.all_reduce inside the loss."
)


def plan_groups(plan: Plan, bucket_bytes: int) -> list[list[Unit]]:
    """Groups that travel independently, each of neighbours in the backward pass.

    Small leaves that a compressor encodes as one make a group of their own, with one unit.
    """

    def join_key(rule: LeafRule) -> Hashable:
        key = None if rule.is_sparse else rule.algorithm._join_key(rule.shape)
        return None if key is None else (rule.algorithm, key, rule.split is None, rule.varying)

    rules, order = plan.rules, list(reversed(range(len(plan.rules))))
    if plan.order is not None:
        places = {key: place for place, key in enumerate(plan.order)}
        order.sort(key=lambda i: places.get(rules[i].key, 0))
    elif len(fill([None] * len(rules), [rule.nbytes for rule in rules], bucket_bytes)) > 1:
        order = backward_order(plan.leaves)
    keys = [join_key(rules[i]) for i in order]
    return [
        [[order[i]] for i in group] if keys[group[0]] is None else [[order[i] for i in group]]
        for group in fill(keys, [rules[i].nbytes for i in order], bucket_bytes)
    ]


@dataclass(frozen=True)
class Summing:
    """How a reducer sums on one axis."""

    axis: Axis
    compressed: Axis  # the part of it over which compressors work
    divisor: int
    integer_divisor: int  # Floats come divided by the window's length; integers truncate once.
    sparse_as_dense: SparseAsDense

    def exchange(
        self, rules: list[LeafRule], leaves: list[Any], states: dict[str, Any]
    ) -> Exchange[list[Outcome]]:
        """For each leaf of a unit, its sum over the divisor, in the rule's dtype."""
        rule, leaf = rules[0], leaves[0]
        divisor = self.divisor if rule.is_float else self.integer_divisor
        if not rule.is_shared:
            return [Outcome(map_values(lambda x: x.astype(rule.dtype), leaf))]
        if rule.is_sparse:
            outcomes = [Outcome((yield from self._sum_rows(rule, leaf)))]
        elif rule.algorithm is not Compression.none:
            outcomes = yield from self._sum_compressed(rules, leaves, states)
        elif rule.split is not None:
            parts = parts_of(Leaf(widen(leaf), None, rule.split), self.axis)
            outcomes = [Outcome((yield SumScatter(parts)))]
        else:
            return [Outcome((yield from sum_exactly(leaf, divisor)).astype(rule.dtype))]

        def finished(rule: LeafRule, outcome: Outcome) -> Outcome:
            total = map_values(lambda x: divide(x, divisor).astype(rule.dtype), outcome.total)
            return outcome._replace(total=total)

        return list(map(finished, rules, outcomes))

    def _sum_compressed(
        self, rules: list[LeafRule], grads: list[Any], states: dict[str, Any]
    ) -> Exchange[list[Outcome]]:
        # Compressors reshape a leaf, which needs it whole along Explicit axes.
        whole = [sharded_like(refuse_derivative(widen(x), _NO_DERIVATIVE), None) for x in grads]
        leaves = [
            Leaf(x, states.get(rule.key), rule.split, self._limit(rule, grad))
            for rule, grad, x in zip(rules, grads, whole, strict=True)
        ]
        algorithm = rules[0].algorithm
        if self.compressed.size == self.axis.size:
            outcomes = yield from sum_compressed(algorithm, leaves, self.axis)
        else:
            outcomes = yield from sum_in_two_levels(algorithm, leaves, self.axis, self.compressed)
        return [
            x._replace(total=sharded_like(jnp.where(x.finite, x.total, jnp.nan), grad))
            for x, grad in zip(outcomes, grads, strict=True)
        ]

    def _limit(self, rule: LeafRule, grad: Any) -> float | None:
        """The largest sum whose result a narrow dtype such as float16 can hold.

        A residual keeps what exceeds it. Without one, it applies only where the exact result is
        sure to fit, so that the excess is the compressor's own error and no overflow is hidden.
        A user's compressor with state may count on all of it arriving, so it has no limit.
        """
        largest = float(jnp.finfo(rule.dtype).max)  # type: ignore[no-untyped-call]
        is_narrow = largest < 2.0**127  # bfloat16 has the range of float32.
        is_sure_to_fit = grad.dtype == rule.dtype and self.divisor >= self.axis.size
        algorithm = rule.algorithm
        if is_narrow and (algorithm._has_residual if algorithm._stateful else is_sure_to_fit):
            return largest * self.divisor
        return None

    def _sum_rows(self, rule: LeafRule, rows: RowTensor) -> Exchange[Any]:
        rows = map_values(lambda values: refuse_derivative(values, _NO_DERIVATIVE), rows)
        count, as_dense = rows.dense_shape[0], self.sparse_as_dense
        if as_dense == "auto":
            as_dense = self.axis.size * len(rows.indices) >= 2 * count
        if not as_dense:
            return (yield from rule.algorithm._gather_rows(rows, self.axis))
        table = yield from rule.algorithm._sum_table(map_values(widen, rows).to_dense(), self.axis)
        return RowTensor.tree_unflatten(
            rule.shape, (jnp.arange(count, dtype=index_dtype(count)), table)
        )
