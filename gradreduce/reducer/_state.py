"""What a reducer remembers from one update to the next."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from gradreduce.core.axis import Axis
from gradreduce.core.dtypes import summing_dtype
from gradreduce.core.row_tensor import index_dtype, is_rows, with_parts
from gradreduce.core.varying import sharded_like, vary_over
from gradreduce.reducer._plan import LeafRule, Plan


class ReducerState(NamedTuple):
    """One replica's state. Entries are keyed by the leaf's path, and differ between replicas."""

    windows: Array  # how many have ended
    micro_step: Array  # how many updates the current window holds
    compressor: dict[str, Any]  # residuals and warm starts
    accumulated: dict[str, Any]
    weight: Array | None  # the sum of the current window's weights


def starts_window(state: ReducerState) -> Array:
    """Whether the next update is the first of its window."""
    return state.micro_step == 0


def first_state(plan: Plan, steps: int) -> ReducerState:
    accumulates = steps > 1
    return ReducerState(
        windows=jnp.zeros((), jnp.int32),
        micro_step=jnp.zeros((), jnp.int32),
        compressor={
            rule.key: rule.algorithm._init_state(rule.shape)
            for rule in plan.rules
            if rule.has_state
        },
        accumulated={
            rule.key: empty_buffer(leaf, steps)
            for rule, leaf in zip(plan.rules, plan.leaves, strict=True)
            if accumulates
        },
        weight=jnp.zeros((), weight_dtype(plan.rules)) if accumulates else None,
    )


def weight_dtype(rules: list[LeafRule]) -> Any:
    is_double = any(rule.dtype in (jnp.float64, jnp.complex128) for rule in rules)
    return jnp.float64 if is_double else jnp.float32


def empty_buffer(like: Any, steps: int) -> Any:
    """Room for a window's gradients of one leaf."""
    dtype = summing_dtype(like.dtype)
    if not is_rows(like):
        zeros = jnp.zeros(like.shape, dtype)
        # Only a traced leaf's sharding is sure to be that of one replica's gradient.
        return sharded_like(zeros, like) if isinstance(like, jax.core.Tracer) else zeros
    capacity = steps * like.indices.shape[0]
    return with_parts(
        like,
        indices=jnp.full(capacity, like.dense_shape[0], index_dtype(like.dense_shape[0])),
        values=jnp.zeros((capacity, *like.dense_shape[1:]), dtype),
    )


def typed_for(state: ReducerState, plan: Plan, axis: Axis) -> ReducerState:
    """Marks what differs between replicas, so that `state` can be a loop's carry."""
    if not axis.checked:
        return state
    extra = {rule.key: rule.varying for rule in plan.rules}

    def mark(entries: dict[str, Any]) -> dict[str, Any]:
        return {key: marked(entry, extra.get(key, ())) for key, entry in entries.items()}

    def marked(entry: Any, names: Any) -> Any:
        return jax.tree.map(lambda x: vary_over(axis.vary(x), names), entry)

    return state._replace(
        compressor=mark(state.compressor),
        accumulated=mark(state.accumulated),
        weight=marked(state.weight, ()),
    )


def check_state(state: ReducerState, plan: Plan, steps: int) -> None:
    """Refuses state that was made for other gradients or other settings."""
    if jnp.ndim(state.windows) != 0:
        raise ValueError(
            "The state holds several replicas, but update takes one replica's. Map over its "
            "leading axis: in_axes=0 for pmap and vmap, PartitionSpec(axis_name) for shard_map."
        )
    expected = jax.eval_shape(lambda: first_state(plan, steps))
    # A table given to init as a dense array has an entry that its rows never use, and so
    # has an integer parameter.
    unused = {rule.key for rule in plan.rules if rule.is_sparse}
    stray = (state.compressor.keys() - expected.compressor.keys() - unused) | (
        state.accumulated.keys() - expected.accumulated.keys() - plan.float0_keys
    )
    if stray:
        _refuse(f"it has an entry for grads{min(stray)}, which this update would not use")
    for rule, leaf in zip(plan.rules, plan.leaves, strict=True):
        if rule.has_state:
            _check_entry(rule, state.compressor, expected.compressor)
        if steps > 1 and rule.is_sparse:
            _check_row_buffer(rule, state.accumulated.get(rule.key), len(leaf.indices), steps)
        elif steps > 1:
            _check_entry(rule, state.accumulated, expected.accumulated)


def _check_entry(rule: LeafRule, found: dict[str, Any], expected: dict[str, Any]) -> None:
    if rule.key not in found:
        _refuse(f"it has no entry for {rule.name}")
    has, needs = (jax.tree.map(jnp.shape, entries[rule.key]) for entries in (found, expected))
    if jax.tree.flatten(has) != jax.tree.flatten(needs):
        _refuse(f"for {rule.name} it holds shapes {has} where {needs} are needed")


def _check_row_buffer(rule: LeafRule, buffer: Any, count: int, steps: int) -> None:
    if not is_rows(buffer) or buffer.dense_shape != rule.shape:
        _refuse(f"{rule.name} is a RowTensor, but init did not see such a RowTensor there")
    if len(buffer.indices) < steps * count:
        _refuse(
            f"{rule.name} has {count} rows, and there is room for {len(buffer.indices) // steps}"
        )


def _refuse(reason: str) -> None:
    raise ValueError(
        f"The state does not fit: {reason}. Make it with this reducer's init, from a tree shaped "
        f"like these gradients."
    )
