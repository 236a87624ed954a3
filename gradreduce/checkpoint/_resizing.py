"""Fits a saved accumulation window to the state that it is restored into."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gradreduce.core.placement import Merge, placements
from gradreduce.core.row_tensor import RowTensor
from gradreduce.reducer import ReducerState


def merge_rules(entries: dict[str, Any], arrays: dict[str, Any], like: Any) -> dict[str, Merge]:
    """The rule that each leaf declares, with `Merge.WINDOW` settled by what was saved."""
    rules = {path: placement.merge for path, placement in placements(like).items()}
    for prefix, node in _nodes(like, ReducerState):
        if node.weight is not None:
            weight, count = (
                arrays[entries[prefix + x]["array"]] for x in (".weight", ".micro_step")
            )
            # Without weights, each micro-step adds 1.
            rule = Merge.TOTAL if np.any(weight != count) else Merge.MEAN
            rules |= {p: rule for p in rules if p.startswith(prefix) and rules[p] is Merge.WINDOW}
    return rules


def merged(path: str, rows: Any, rule: Merge) -> Any:
    if rule is Merge.EQUAL:
        raise ValueError(
            f"state{path} differs between the {len(rows)} replicas that were saved and cannot be "
            f"merged. Restore onto {len(rows)} replicas; if it is a sparse accumulator, save again "
            f"at the end of a window."
        )
    return np.asarray(rows.mean(axis=0, dtype=np.promote_types(rows.dtype, "f8")), rows.dtype)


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
