"""What a model carries beside the parameters that are trained: frozen leaves, and its state."""

import sys
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gradreduce.core.axis import Axis
from gradreduce.core.paths import shown
from gradreduce.reducer import DistributedGradReducer


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Frozen:
    """The leaves of a model that get no gradient, by their position among all of its leaves."""

    arrays: dict[str, Any]  # keyed by path, which a checkpoint can rely on
    structure: Any = field(metadata={"static": True})
    array_places: tuple[tuple[int, str], ...] = field(metadata={"static": True})
    objects: tuple[tuple[int, Any], ...] = field(metadata={"static": True})


def partition(model: Any) -> tuple[Any, Frozen]:
    """Returns `model` with None in place of every leaf that is not a float array, and those."""
    named, structure = jax.tree.flatten_with_path(_with_numbers_as_arrays(model))
    trained, arrays, places, objects = [], {}, [], []
    for position, (path, leaf) in enumerate(named):
        is_array = isinstance(leaf, Array | np.ndarray | np.generic)
        is_trained = is_array and jnp.issubdtype(leaf.dtype, jnp.inexact)
        trained.append(leaf if is_trained else None)
        if is_array and not is_trained:
            arrays[jax.tree_util.keystr(path)] = leaf
            places.append((position, jax.tree_util.keystr(path)))
        elif not is_array:
            objects.append((position, leaf))
    return jax.tree.unflatten(structure, trained), Frozen(
        arrays, structure, tuple(places), tuple(objects)
    )


def combine(trained: Any, frozen: Frozen) -> Any:
    """Undoes `partition`."""
    leaves = frozen.structure.flatten_up_to(trained)
    for position, key in frozen.array_places:
        leaves[position] = frozen.arrays[key]
    for position, value in frozen.objects:
        leaves[position] = value
    return frozen.structure.unflatten(leaves)


def _with_numbers_as_arrays(model: Any) -> Any:
    """A Python float is a parameter, except in an Equinox module, where it is a setting."""
    equinox = sys.modules.get("equinox")
    return jax.tree.map(
        lambda leaf: jnp.asarray(leaf) if isinstance(leaf, float | complex) else leaf,
        model,
        is_leaf=lambda node: equinox is not None and isinstance(node, equinox.Module),
    )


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
