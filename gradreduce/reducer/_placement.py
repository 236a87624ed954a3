"""Declares where a reducer's state lives."""

from typing import Any

import jax
import jax.numpy as jnp

from gradreduce.core.paths import plain_keys
from gradreduce.core.placement import Held, Merge, Placement, declare
from gradreduce.core.row_tensor import is_rows
from gradreduce.reducer._state import ReducerState


def declare_reducer_state(state: ReducerState, is_weighted: bool = False) -> Any:
    """A weighted window holds totals over all replicas; any other holds each one's own sums.

    Weights come with each update, so a state cannot tell that it has none. Its values can.
    """
    window = Merge.TOTAL if is_weighted else Merge.WINDOW

    def own(tree: Any, merge: Merge) -> Any:
        def place(path: Any, x: Any) -> Any:
            merges = not is_rows(x) and jnp.issubdtype(x.dtype, jnp.inexact)
            # PowerSGD's warm start holds no gradient, and its shape follows the leaf's shards.
            is_guess = "warm_start" in plain_keys(path)[1:]
            placement = Placement(Held.PER_REPLICA, merge if merges else Merge.EQUAL, is_guess)
            return jax.tree.map(lambda _: placement, x)

        return jax.tree.map_with_path(place, tree, is_leaf=is_rows)

    counter: Any = Placement(Held.REPLICATED)
    return ReducerState(
        windows=counter,
        micro_step=counter,
        compressor=own(state.compressor, Merge.MEAN),
        accumulated=own(state.accumulated, window),
        weight=own(state.weight, window),
    )


declare.register(ReducerState, declare_reducer_state)
