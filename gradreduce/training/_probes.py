"""Finds out, by tracing an optimizer, what its results depend on."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array

from gradreduce.core.axis import Axis, AxisName, axis_names
from gradreduce.core.row_tensor import densify
from gradreduce.core.varying import vary_over, varying_axes
from gradreduce.reducer import DistributedGradReducer
from gradreduce.training._local_leaves import local_keys


def refuse_coupling(
    optimizer: Any, reducer: DistributedGradReducer, grads: Any, extra: dict[str, Any]
) -> None:
    """Refuses an optimizer through which local gradients would reach shared parameters."""
    local = local_keys(reducer, grads)
    if not local:
        return

    def shared_updates(tree: Any, noise: Array) -> list[Array]:
        tree = jax.tree.map_with_path(
            lambda path, x: x + noise.astype(x.dtype) if is_local(path) else x, tree
        )
        stand_ins = {"value": jnp.float32(0), "grad": tree, "value_fn": optax.tree.sum}
        keywords = {name: stand_ins.get(name, value) for name, value in extra.items()}
        updates, _ = _two_updates(optimizer, tree, keywords)
        return [x for path, x in jax.tree.leaves_with_path(updates) if not is_local(path)]

    def is_local(path: Any) -> bool:
        return jax.tree_util.keystr(path) in local

    if _depends_on_noise(shared_updates, grads, reducer.axis_name):
        raise ValueError(
            f"The optimizer mixes leaves, as clip_by_global_norm and apply_if_finite do, so the "
            f"local params{min(local)} would make shared parameters differ between replicas. "
            f"Give local and shared leaves an optimizer each with optax.partition."
        )


def reads_value(optimizer: Any, params: Any, axis_name: AxisName) -> bool:
    """Whether `optimizer` uses the loss. It may not use `value_fn`, which a window cannot offer."""

    def results(tree: Any, noise: Array) -> tuple[Any, Any]:
        keywords = {"value": noise, "grad": tree, "value_fn": _refused_value_fn}
        return _two_updates(optimizer, tree, keywords)

    return _depends_on_noise(results, params, axis_name)


def _refused_value_fn(*_: Any, **__: Any) -> Array:
    raise ValueError(
        "The optimizer calls value_fn, as a line search does, but with accumulation_steps the "
        "window's earlier batches are gone. Use accumulation_steps=1, or an optimizer without "
        "one, such as optax.lbfgs(learning_rate, linesearch=None)."
    )


def _two_updates(optimizer: Any, tree: Any, extra: dict[str, Any]) -> tuple[Any, Any]:
    inner = optax.with_extra_args_support(optimizer)
    state = inner.init(tree)
    for _ in range(2):  # the second sees what the first left in the state
        updates, state = inner.update(tree, state, tree, **extra)
    return updates, state


def _depends_on_noise(function: Callable[..., Any], like: Any, axis_name: AxisName) -> bool:
    """Whether `function(tree, noise)` differs between replicas where the scalar `noise` does."""
    axis = Axis.find(axis_name)
    checked = frozenset() if axis is None else axis.checked
    is_varying = []

    def noted(tree: Any, noise: Array) -> Any:
        result = function(tree, vary_over(noise, checked))
        is_varying.append(any(varying_axes(x) & checked for x in jax.tree.leaves(result)))
        return result

    # Checked shard_map tracks what depends on the noise. For other axes a vmap of the same name
    # does, whose out_axes=None then fails.
    names = [name for name in axis_names(axis_name) if name not in checked]
    mapped: Any = noted
    for name in names:
        mapped = jax.vmap(mapped, in_axes=(None, 0), out_axes=None, axis_name=name)
    dense = jax.eval_shape(densify, like)
    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), dense)
    try:
        jax.eval_shape(mapped, shapes, jax.ShapeDtypeStruct((2,) * len(names), jnp.float32))
    except ValueError:
        if not is_varying:
            raise
        return True
    return is_varying[0]
