"""Saving and restoring training state."""

from gradreduce.checkpoint._checkpoint import latest_checkpoint, restore_checkpoint, save_checkpoint

__all__ = ["latest_checkpoint", "restore_checkpoint", "save_checkpoint"]
