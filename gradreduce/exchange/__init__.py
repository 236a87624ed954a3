"""How values cross the wire. Internal.

A reduction is a generator that yields the collectives it needs and is sent their results. `run`
steps many generators together and fuses their requests, so no algorithm has to know about
buckets, and `metered` counts the bytes of the very same code.
"""

from gradreduce.exchange._buckets import DEFAULT_BUCKET_BYTES, fill, run, run_groups
from gradreduce.exchange._order import backward_order
from gradreduce.exchange._requests import (
    AllToAll,
    Exchange,
    Gather,
    HalfSum,
    Max,
    Sum,
    SumScatter,
    Verdict,
    metered,
    over,
    together,
)
from gradreduce.exchange._routes import (
    RowCodec,
    choose_route,
    divide,
    gather_rows,
    in_parts,
    own_part,
    scatter_encoded,
    sum_exactly,
)

__all__ = [
    "DEFAULT_BUCKET_BYTES",
    "AllToAll",
    "Exchange",
    "Gather",
    "HalfSum",
    "Max",
    "RowCodec",
    "Sum",
    "SumScatter",
    "Verdict",
    "backward_order",
    "choose_route",
    "divide",
    "fill",
    "gather_rows",
    "in_parts",
    "metered",
    "over",
    "own_part",
    "run",
    "run_groups",
    "scatter_encoded",
    "sum_exactly",
    "together",
]
