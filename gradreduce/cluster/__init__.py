"""Jobs of several processes: joining one, exchanging objects, and ending it when a rank fails."""

from gradreduce.cluster._arrays import broadcast_arrays as broadcast_arrays
from gradreduce.cluster._arrays import broadcast_parameters
from gradreduce.cluster._init import init
from gradreduce.cluster._job import count_step as count_step
from gradreduce.cluster._job import local_rank, rank, size
from gradreduce.cluster._objects import allgather_object, barrier, broadcast_object
from gradreduce.cluster._objects import allgather_text as allgather_text

__all__ = [
    "allgather_object",
    "barrier",
    "broadcast_object",
    "broadcast_parameters",
    "init",
    "local_rank",
    "rank",
    "size",
]
