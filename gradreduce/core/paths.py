"""Naming leaves by their place in a tree."""

from collections.abc import Callable
from typing import Any, TypeAlias

import jax

# Arrays in nested containers, whose structure Python's types cannot express.
PyTree: TypeAlias = Any


class LeafPath(tuple[Any, ...]):
    """A JAX key path on which `"bias" in path` also works, rather than being quietly false."""

    def __contains__(self, item: object) -> bool:
        if isinstance(item, str):
            return item in plain_keys(self)
        return super().__contains__(item)


def plain_keys(path: tuple[Any, ...]) -> tuple[str, ...]:
    """The keys of `path` as text, the same for a dict entry, an attribute or a list index."""
    return tuple(jax.tree_util.keystr((key,), simple=True) for key in path)


def shown(path: tuple[Any, ...], root: str = "grads") -> str:
    return root + jax.tree_util.keystr(path)


def by_path(tree: PyTree, is_leaf: Callable[[Any], bool] | None = None) -> dict[str, Any]:
    """The leaves of `tree`, keyed by their paths as text, such as "['layer'].weight"."""
    return {jax.tree_util.keystr(path): x for path, x in jax.tree.leaves_with_path(tree, is_leaf)}
