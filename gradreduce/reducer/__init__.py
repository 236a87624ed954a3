"""`DistributedGradReducer`, and what the rest of the package may ask of one."""

from gradreduce.reducer._placement import declare_reducer_state
from gradreduce.reducer._reducer import SCOPE, DistributedGradReducer
from gradreduce.reducer._state import ReducerState, starts_window
from gradreduce.reducer._steps import (
    flush_window,
    keeps_state,
    ready_order,
    reduce_window,
    sent_exactly,
    slice_reducers,
    treatments,
)
from gradreduce.reducer._traffic import Traffic
from gradreduce.reducer._update import Reduction, share, weighted

__all__ = [
    "SCOPE",
    "DistributedGradReducer",
    "ReducerState",
    "Reduction",
    "Traffic",
    "declare_reducer_state",
    "flush_window",
    "keeps_state",
    "ready_order",
    "reduce_window",
    "sent_exactly",
    "share",
    "slice_reducers",
    "starts_window",
    "treatments",
    "weighted",
]
