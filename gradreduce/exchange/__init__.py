"""How values cross the wire. Internal.

The reduction of one leaf is a generator that yields the collectives it needs and is sent their
results. `run` steps the generators of a whole tree together and fuses small requests, so no
algorithm has to know about buckets, and `metered` counts the bytes of the very same code.
"""

from gradreduce.exchange._buckets import DEFAULT_BUCKET_BYTES, run
from gradreduce.exchange._exact import divide, gather_rows, map_values, sum_exactly, widen
from gradreduce.exchange._fence import computed_once
from gradreduce.exchange._requests import Exchange, Gather, Max, Shuffle, Sum, metered

__all__ = [
    "DEFAULT_BUCKET_BYTES",
    "Exchange",
    "Gather",
    "Max",
    "Shuffle",
    "Sum",
    "computed_once",
    "divide",
    "gather_rows",
    "map_values",
    "metered",
    "run",
    "sum_exactly",
    "widen",
]
