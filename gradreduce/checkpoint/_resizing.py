"""Fits what the replicas saved to another number of them, by the rule that each leaf declares."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from gradreduce.checkpoint._leaves import Leaf, looks_mapped, reducer_states, without_replica_axis
from gradreduce.checkpoint._stored import Box, Stored, cut, shape_of, whole, within
from gradreduce.core.placement import Merge
from gradreduce.core.row_tensor import is_rows


def read_one_replica(
    stored: Stored,
    path: str,
    rule: Merge,
    replicas: int,
    sound_sites: Callable[[int], Sequence[int]],
    box: Box,
    out: NDArray[Any],
) -> None:
    """Fills `out` with what each of `replicas` is to hold of a box of the leaf."""
    entry = stored.entries[path]
    saved = entry.replicas or 1
    scale = saved / replicas if rule is Merge.TOTAL else 1
    if not entry.per_replica and scale == 1:
        return stored.read(path, box, out)
    rows = sound_sites(saved) if rule is Merge.SITE_MEAN else range(saved)
    for part in cut(box, out.itemsize):
        target = out[within(part, box)]
        row = np.empty_like(target)
        if not entry.per_replica:
            stored.read(path, part, row)
            target[...] = row * scale
            continue
        is_summed = rule not in (Merge.EQUAL, Merge.FIRST)
        total = np.zeros(row.shape, _widest(row.dtype)) if is_summed else None
        for index in rows[:1] if rule is Merge.FIRST else rows:
            stored.read(path, ((index, index + 1), *part), row[None])
            if total is not None:
                total += row
            elif not index:
                target[...] = row
            elif row.tobytes() != target.tobytes():
                raise ValueError(
                    f"state{path} differs between the {saved} replicas that were saved and cannot "
                    f"be merged. Restore onto {saved} replicas; if it is a sparse accumulator, "
                    f"save again at the end of a window."
                )
        if total is not None:
            total /= replicas if rule is Merge.TOTAL else len(rows)
            target[...] = total


def sound_sites(stored: Stored, rules: dict[str, Merge], sites: int) -> list[int]:
    """Which of the saved sites have not overflowed. Even the others' finite values are worthless.

    Some values, such as an attention mask's, are infinite at every site. So the sound sites are
    those with the fewest that are not finite.
    """
    counts = np.zeros(sites, np.int64)
    for path, entry in stored.entries.items():
        if rules.get(path) is Merge.SITE_MEAN and entry.per_replica and entry.replicas == sites:
            for box in cut(whole(entry.stored_shape), jnp.dtype(entry.dtype).itemsize):
                values = np.empty(shape_of(box), jnp.dtype(entry.dtype))
                stored.read(path, box, values)
                counts[slice(*box[0])] += (~np.isfinite(values)).reshape(len(values), -1).sum(1)
    return np.flatnonzero(counts == counts.min()).tolist()


def merge_rules(stored: Stored, like: Any, leaves: dict[str, Leaf]) -> dict[str, Merge]:
    """Each leaf's rule, with `Merge.WINDOW` settled by what was saved."""
    rules = {path: x.placement.merge if x.placement else Merge.EQUAL for path, x in leaves.items()}
    for _, paths in reducer_states(like):
        window = [x for x in jax.tree.leaves(paths) if rules.get(x) is Merge.WINDOW]
        if window:
            weight, count = (saved_value(stored, x) for x in (paths.weight, paths.micro_step))
            # Without weights, each micro-step adds 1.
            rules |= dict.fromkeys(window, Merge.TOTAL if np.any(weight != count) else Merge.MEAN)
    return rules


def emptied_rows(stored: Stored, like: Any) -> dict[str, int]:
    """What fills each sparse accumulator that was saved with room for another number of ids."""
    fillers = {}
    for state, paths in reducer_states(like):
        pairs = (jax.tree.leaves(x.accumulated, is_leaf=is_rows) for x in (state, paths))
        for rows, named in zip(*pairs, strict=True):
            if not is_rows(rows):
                continue
            for part, filler in (("indices", rows.dense_shape[0]), ("values", 0)):
                path, shape = getattr(named, part), getattr(rows, part).shape[1:]
                entry = stored.entries.get(path)
                if entry is None or entry.shape == shape or entry.shape[1:] != shape[1:]:
                    continue
                if saved_value(stored, paths.micro_step).any():
                    raise ValueError(
                        f"state{path} was saved in the middle of a window, with room for another "
                        f"number of ids. Restore with the saved batch shape and window length, or "
                        f"pass reset_reducer=True to drop that window."
                    )
                fillers[path] = filler
    return fillers


def check_replicas(stored: Stored, stacked: dict[str, Leaf]) -> None:
    """A leading axis that changes by itself is a change in the model, and not a resize."""
    stacked = {path: leaf for path, leaf in stacked.items() if not leaf.is_by_site}
    declared = [leaf.replicas for leaf in stacked.values() if leaf.declares_rows]
    counts = declared or [leaf.replicas for leaf in stacked.values()]
    for path, leaf in stacked.items():
        is_as_saved = leaf.replicas == stored.entries[path].replicas
        if leaf.replicas != counts[0] and not (declared and is_as_saved):
            raise without_replica_axis(path, leaf)


def check_undeclared_axes(stored: Stored, leaves: dict[str, Leaf]) -> None:
    """A leading axis may change only if something besides its length shows that it holds replicas.

    A save that saw such a sign has stored equal rows once.
    """
    is_mapped = looks_mapped(leaves)
    if is_mapped or any(leaf.declares_rows for leaf in leaves.values()):
        return
    for path, leaf in leaves.items():
        entry = stored.entries[path]
        if leaf.placement is not None or entry.replicas is None:
            continue
        has_axis = len(leaf.shape) > len(entry.shape)
        is_kept = has_axis and entry.replicas in (leaf.shape[0], leaf.replicas)
        if not is_kept and (entry.per_replica or (has_axis and is_mapped is False)):
            raise ValueError(
                f"state{path} is {entry.dtype}{[entry.replicas, *entry.shape]} in the checkpoint "
                f"and {leaf.dtype}{list(leaf.shape)} in the state given. Pass a state of the "
                f"saved shapes. If the leading axis holds replicas, build the state with "
                f"gr.replicate. Replicas that differ cannot be merged."
            )


def saved_value(stored: Stored, named: Any) -> NDArray[Any]:
    """All that is stored of a leaf. `named` is its path, or an NNX Variable that holds the path."""
    path = jax.tree.leaves(named)[0]
    entry = stored.entries[path]
    out = np.empty(entry.stored_shape, entry.dtype)
    stored.read(path, whole(out.shape), out)
    return out


def _widest(dtype: Any) -> type:
    return np.complex128 if jnp.issubdtype(dtype, jnp.complexfloating) else np.float64
