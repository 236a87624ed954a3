"""Restores a checkpoint under another compressor, accumulation or loss scale."""

import warnings
from typing import Any

import jax
import jax.numpy as jnp

from gradreduce.checkpoint._leaves import paths_of, reducer_states
from gradreduce.checkpoint._resizing import saved_value
from gradreduce.checkpoint._stored import Entry, Stored
from gradreduce.checkpoint._switching import Switch, drop
from gradreduce.core.placement import nodes
from gradreduce.core.row_tensor import is_rows
from gradreduce.training._state import TrainState

# The count of finished windows is not among these, so that a warm-up does not start again.
_REDUCER_FIELDS = "micro_step", "compressor", "accumulated", "weight"


def resettable(like: Any) -> tuple[str, ...]:
    """The prefixes of the paths, saved or in `like`, that `reset_reducer=True` does not read."""
    prefixes = []
    for _, paths in reducer_states(like):
        # This ends in "." for a ReducerState, and in "['" for the mapping that NNX makes of one.
        start = jax.tree.leaves(paths.micro_step)[0].rpartition("micro_step")[0]
        prefixes += [start + field for field in _REDUCER_FIELDS]
    for prefix, state in nodes(like, lambda node: isinstance(node, TrainState)):
        prefixes += [f"{prefix}.loss_scale", f"{prefix}.window_loss"]
        # A state that has this copy of the model state overwrites it when a window starts.
        if state.window_start is None:
            prefixes.append(f"{prefix}.window_start")
    return tuple(prefixes)


def plan_reset(switch: Switch, like: Any) -> None:
    """Changes `switch` so that the resettable leaves keep the values that `like` has."""
    prefixes = resettable(like)
    drop(switch, *prefixes)
    for path, value in paths_of(like).items():
        if not path.startswith(prefixes):
            continue
        is_deleted = isinstance(value, jax.Array) and value.is_deleted()
        if is_deleted or isinstance(value, jax.ShapeDtypeStruct):
            raise ValueError(
                f"With reset_reducer=True, state{path} comes from the state given, but has no "
                f"values there. Pass a fresh state, such as step.init(params)."
            )
        switch.fresh.add(path)


def needs_reset(path: str, entry: Entry | None, like: Any) -> ValueError:
    """The error for a resettable leaf that does not fit."""
    if entry is None:
        fault = "is missing in the checkpoint"
    elif path not in paths_of(like):
        fault = "is missing in the state given"
    else:
        fault = f"is {entry.dtype}{list(entry.shape)} in the checkpoint but not in the state given"
    return ValueError(
        f"state{path} {fault}, so the compressor, accumulation or loss scale has changed. Pass "
        f"reset_reducer=True to start those afresh and keep the parameters and the optimizer."
    )


def warn_of_unchecked_window(stored: Stored, like: Any) -> None:
    """Warns of an unfinished window that would be wrong under another `accumulation_steps`.

    No state records that setting, so a change cannot be seen here. Dense floats do not depend on
    it, because their sum is divided by the weight that was accumulated with it. Sparse rows do,
    because it decides where the next batch's rows go, and integers are divided by it.
    """
    for state, paths in reducer_states(like):
        pairs = (jax.tree.leaves(x.accumulated, is_leaf=is_rows) for x in (state, paths))
        for buffer, named in zip(*pairs, strict=True):
            if not is_rows(buffer) and jnp.issubdtype(buffer.dtype, jnp.inexact):
                continue
            if saved_value(stored, paths.micro_step).any() and (
                is_rows(buffer) or saved_value(stored, named).any()
            ):
                warnings.warn(
                    f"state{jax.tree.leaves(named)[0]} is a sparse or integer accumulator from the "
                    f"middle of a window, which gives a wrong gradient if accumulation_steps has "
                    f"changed. If it has, pass reset_reducer=True. A checkpoint from the end of a "
                    f"window is safe either way.",
                    RuntimeWarning,
                    stacklevel=2,
                )
                return
