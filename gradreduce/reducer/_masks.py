"""Masks: a bool for each leaf, given as a pytree, a prefix of one, or a function."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from gradreduce.core.paths import LeafPath, plain_keys, shown
from gradreduce.core.row_tensor import is_rows


def checked_mask(option: str, mask: Any) -> Any:
    """A copy of `mask` that later changes to the original cannot reach."""
    if mask is None or _is_function(mask):
        return mask
    # Mapping over gradients leaves a RowTensor of bools, for which its values speak.
    return jax.tree.map_with_path(
        lambda path, x: _as_bool(x.values if is_rows(x) else x, shown(path, option)),
        mask,
        is_leaf=is_rows,
    )


def mask_reader(option: str, mask: Any, tree: Any, default: bool) -> Callable[[Any, Any], bool]:
    """A function that gives the mask's value for the leaf at a path of `tree`."""
    if mask is None:
        return lambda path, leaf: default
    if _is_function(mask):
        return lambda path, leaf: _as_bool(
            mask(LeafPath(path), leaf), f"{option}'s result for {shown(path)}"
        )

    # Matching by path lets a dict mask an attribute tree, and a tuple a list.
    entries = {plain_keys(path): (path, value) for path, value in jax.tree.leaves_with_path(mask)}
    nodes = jax.tree.leaves_with_path(tree, is_leaf=_ends_a_path)
    places = {keys for path, _ in nodes for keys in _prefixes(plain_keys(path))}
    for keys, (path, _) in entries.items():
        if keys and keys not in places:
            raise ValueError(
                f"{option} does not fit the gradients: it has {shown(path, option)}, and they "
                f"have nothing there. Give it their structure, or a prefix of it."
            )

    def read(path: Any, leaf: Any) -> bool:
        for keys in _prefixes(plain_keys(path)):
            if keys in entries:
                return bool(entries[keys][1])
        raise ValueError(
            f"{option} does not fit the gradients: it says nothing about {shown(path)}. "
            f"Give it their structure, or a prefix of it."
        )

    return read


def _ends_a_path(node: Any) -> bool:
    return node is None or is_rows(node) or (isinstance(node, dict | list | tuple) and not node)


def _prefixes(keys: tuple[str, ...]) -> list[tuple[str, ...]]:
    return [keys[:length] for length in range(len(keys) + 1)]


def _is_function(mask: Any) -> bool:
    # An Equinox module of bools is callable too.
    leaves = jax.tree.leaves(mask)
    return callable(mask) and not (leaves and all(isinstance(x, bool | np.bool_) for x in leaves))


def _as_bool(value: Any, name: str) -> bool:
    if isinstance(value, jax.core.Tracer):
        raise TypeError(f"{name} is traced. A mask may depend on paths and shapes, not on values.")
    if np.ndim(value) != 0 or np.asarray(value).dtype != bool:
        raise TypeError(f"{name} must be True or False; got {value!r}.")
    return bool(value)
