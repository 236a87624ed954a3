"""What `gradreduce run` does: it starts this machine's ranks and sees them all end."""

from gradreduce.cluster.launcher._attempt import (
    SAVING_GRACE_SECONDS,
    SHORT_GRACE_SECONDS,
    LaunchPlan,
)
from gradreduce.cluster.launcher._launch import launch

__all__ = ["SAVING_GRACE_SECONDS", "SHORT_GRACE_SECONDS", "LaunchPlan", "launch"]
