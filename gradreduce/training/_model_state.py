"""Model state on its way into a replica's loss and back."""

import sys
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from gradreduce.core.axis import Axis
from gradreduce.core.paths import shown
from gradreduce.reducer import DistributedGradReducer


def own_copy(model_state: Any, axis: Axis) -> Any:
    """New containers, which a loss may update in place, with this replica's own NNX streams."""
    nnx = sys.modules.get("flax.nnx")

    def is_stream(node: Any) -> bool:
        return nnx is not None and isinstance(node, nnx.RngKey)

    def own_keys(keys: Array) -> Array:
        # Replica 0's keys are the ones stored, so they stay as they are.
        folded = jax.vmap(jax.random.fold_in, (0, None))(keys.ravel(), axis.index())
        return jnp.where(axis.index() == 0, keys, folded.reshape(keys.shape))

    return jax.tree.map(
        lambda node: jax.tree.map(own_keys, node) if is_stream(node) else node,
        model_state,
        is_leaf=is_stream,
    )


def check_returned(new: Any, old: Any) -> None:
    def layout(tree: Any) -> dict[str, Any]:
        named = jax.tree.leaves_with_path(tree)
        shapes = {shown(path, "model_state"): jnp.shape(x) for path, x in named}
        return {**shapes, "its structure": jax.tree.structure(tree)}

    given, returned = layout(old), layout(new)
    for name in [*sorted(returned.keys() - given.keys()), *given]:
        if given.get(name) != returned.get(name):
            raise TypeError(
                f"The loss must return model state with the structure and shapes it was given, "
                f"but {name} went from {given.get(name, 'missing')} to "
                f"{returned.get(name, 'missing')}."
            )


def average(tree: Any, weight: Any, axis: Axis) -> Any:
    """Floats are averaged by weight, and integers plainly. Keys and flags are replica 0's."""
    leaves, structure = jax.tree.flatten(jax.tree.map(jnp.asarray, tree))

    def only(kind: Any) -> list[Any]:
        return [x if jnp.issubdtype(x.dtype, kind) else None for x in leaves]

    reducer = DistributedGradReducer(axis.names)
    floats, integers = reducer(only(jnp.inexact), weight), reducer(only(jnp.integer))
    return jax.tree.unflatten(
        structure,
        [
            mean if mean is not None else whole if whole is not None else axis.broadcast(x, 0)
            for x, mean, whole in zip(leaves, floats, integers, strict=True)
        ],
    )
