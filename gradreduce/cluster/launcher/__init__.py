"""What `gradreduce run` does: it starts this machine's ranks and sees them all end."""

from gradreduce.cluster.launcher._launch import LaunchPlan, launch

__all__ = ["LaunchPlan", "launch"]
