"""Fits a saved accumulation window to the state that it is restored into."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gradreduce.core.row_tensor import RowTensor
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


def refitted_rows(entries: dict[str, Any], like: Any) -> dict[str, tuple[str, int]]:
    """The leaves of sparse accumulators that were saved with room for another number of ids.

    For each path it gives its reducer state's, and what fills the leaf while a window is empty.
    """
    found = {}
    for prefix, node in _nodes(like, ReducerState):
        for key, rows in _nodes(node.accumulated, RowTensor):
            for part, filler in (("indices", rows.dense_shape[0]), ("values", 0)):
                path, shape = f"{prefix}.accumulated{key}.{part}", getattr(rows, part).shape[1:]
                saved = tuple(entries[path]["shape"]) if path in entries else shape
                if saved != shape and saved[1:] == shape[1:]:
                    found[path] = prefix, filler
    return found


def empty_rows(entries: dict[str, Any], arrays: dict[str, Any], like: Any) -> dict[str, int]:
    """What fills each of the `refitted_rows`, none of which may have held anything."""
    fillers = {}
    for path, (prefix, filler) in refitted_rows(entries, like).items():
        if jnp.any(arrays[entries[f"{prefix}.micro_step"]["array"]]):
            raise ValueError(
                f"state{path} was saved in the middle of a window, with room for another number "
                f"of ids. Restore with the saved batch shape, and save at the end of a window."
            )
        fillers[path] = filler
    return fillers


def _nodes(tree: Any, kind: type) -> Iterator[tuple[str, Any]]:
    for path, node in jax.tree.leaves_with_path(tree, is_leaf=lambda x: isinstance(x, kind)):
        if isinstance(node, kind):
            yield jax.tree_util.keystr(path), node
