"""Collectives and mirrors with the right backward rules, as `jax.custom_vjp` functions.

Each replica has its own loss and the objective is their sum. All take pytrees, and give the same
gradients under pmap, `shard_map` (checked or not) and vmap. `mean_flag` divides by the replica
count in the backward pass only.
"""

from gradreduce.bprop._collectives import (
    all_gather,
    all_reduce,
    all_to_all,
    broadcast,
    reduce_scatter,
    virtual_div,
)
from gradreduce.bprop._mirrors import (
    mirror,
    mirror_counted_step,
    mirror_counted_step_rule,
    mirror_mini_step,
    mirror_mini_step_rule,
    mirror_rule,
)

__all__ = [
    "all_gather",
    "all_reduce",
    "all_to_all",
    "broadcast",
    "mirror",
    "mirror_counted_step",
    "mirror_counted_step_rule",
    "mirror_mini_step",
    "mirror_mini_step_rule",
    "mirror_rule",
    "reduce_scatter",
    "virtual_div",
]
