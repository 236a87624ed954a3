"""`DistributedGradReducer`, its state and its traffic report."""

from gradreduce.reducer._reducer import DistributedGradReducer
from gradreduce.reducer._state import ReducerState
from gradreduce.reducer._traffic import Traffic

__all__ = ["DistributedGradReducer", "ReducerState", "Traffic"]
