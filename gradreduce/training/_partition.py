"""Separates what is trained from what a model merely carries."""

import sys
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array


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
