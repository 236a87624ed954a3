"""How values cross the wire. Internal.

The reduction of one leaf is a generator that yields the collectives it needs and is sent their
results. `run` steps the generators of a whole tree together and fuses small requests, so no
algorithm has to know about buckets, and `metered` counts the bytes of the very same code.
"""

from gradreduce.core.backend import stored_on_cpu
from gradreduce.exchange._buckets import DEFAULT_BUCKET_BYTES, run
from gradreduce.exchange._exact import divide, gather_rows, sum_exactly
from gradreduce.exchange._requests import Exchange, Gather, Max, Shuffle, Sum, metered

__all__ = [
    "DEFAULT_BUCKET_BYTES",
    "Exchange",
    "Gather",
    "Max",
    "Shuffle",
    "Sum",
    "divide",
    "gather_rows",
    "metered",
    "run",
    "stored_on_cpu",
    "sum_exactly",
]
