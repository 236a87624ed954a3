"""Fits a saved accumulation window to the state that it is restored into."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gradreduce.reducer import ReducerState
from gradreduce.training._replica_step import TrainState


def weighted_sums(entries: dict[str, Any], arrays: dict[str, Any], like: Any) -> set[str]:
    """The paths of weighted windows' sums, whose total a resize must keep, and not their mean."""
    steps = tuple(path for path, node in _nodes(like, TrainState) if node.weighted is not None)
    paths = set()
    for prefix, node in _nodes(like, ReducerState):
        if node.weight is None:
            continue
        weight, count = (
            np.asarray(arrays[entries[f"{prefix}.{name}"]["array"]])
            for name in ("weight", "micro_step")
        )
        # Without weights, each micro-step adds 1.
        if prefix.startswith(steps) or np.any(weight != count):
            paths.add(f"{prefix}.weight")
            paths |= {
                f"{prefix}.accumulated{jax.tree_util.keystr(path)}"
                for path, x in jax.tree.leaves_with_path(node.accumulated)
                if jnp.issubdtype(x.dtype, jnp.inexact)
            }
    return paths


def _nodes(tree: Any, kind: type) -> Iterator[tuple[str, Any]]:
    for path, node in jax.tree.leaves_with_path(tree, is_leaf=lambda x: isinstance(x, kind)):
        if isinstance(node, kind):
            yield jax.tree_util.keystr(path), node
