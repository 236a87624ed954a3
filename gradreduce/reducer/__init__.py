"""`DistributedGradReducer`, and what the rest of the package may ask of one."""

from gradreduce.reducer._placement import declare_reducer_state
from gradreduce.reducer._reducer import (
    DistributedGradReducer,
    keeps_state,
    reduce_window,
    treatments,
)
from gradreduce.reducer._state import ReducerState, starts_window
from gradreduce.reducer._traffic import Traffic
from gradreduce.reducer._update import Reduction, share, weighted

__all__ = [
    "DistributedGradReducer",
    "ReducerState",
    "Reduction",
    "Traffic",
    "declare_reducer_state",
    "keeps_state",
    "reduce_window",
    "share",
    "starts_window",
    "treatments",
    "weighted",
]
