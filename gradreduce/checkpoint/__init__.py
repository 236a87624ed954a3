"""Saving and restoring training state."""

from gradreduce.checkpoint._checkpoint import (
    checkpoint_metadata,
    latest_checkpoint,
    restore_checkpoint,
    restore_params,
    save_checkpoint,
)

__all__ = [
    "checkpoint_metadata",
    "latest_checkpoint",
    "restore_checkpoint",
    "restore_params",
    "save_checkpoint",
]
