"""Restores a checkpoint under another compressor, accumulation or loss scale."""

from typing import Any

import jax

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


def check_sparse_windows(stored: Stored, like: Any) -> None:
    """Refuses an unfinished window whose sparse rows the next batches would overwrite.

    A sparse accumulator has an equal slot for each batch of a window. With twice the batches of
    half the size it has the same shape, so the shapes alone do not show such a change.
    """
    for prefix, state in nodes(like, lambda node: isinstance(node, TrainState)):
        steps, reducer = state.layout and state.layout.window_steps, f"{prefix}.opt_state.reducer"
        for key, buffer in state.opt_state.reducer.accumulated.items():
            if not (steps and is_rows(buffer)):
                continue
            path = f"{reducer}.accumulated[{key!r}].indices"
            done, ids = (
                saved_value(stored, f"{reducer}.micro_step").max(),
                saved_value(stored, path),
            )
            in_later_slots = ids[..., min(done, steps - 1) * (ids.shape[-1] // steps) :]
            if done and (in_later_slots != buffer.dense_shape[0]).any():
                raise ValueError(
                    f"state{path} was saved in the middle of a window of another length than "
                    f"{steps}. Restore with the saved accumulation_steps, or pass "
                    f"reset_reducer=True to drop that window."
                )
