"""Parameters that `allreduce_filter` keeps local to each replica."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from gradreduce.reducer import DistributedGradReducer
from gradreduce.training._replicas import local_rows


def local_keys(reducer: DistributedGradReducer, params: Any) -> set[str]:
    return {rule.key for rule in reducer._plan(params).rules if not rule.is_shared}


def stacked_by_replica(x: Array) -> Array:
    """A copy of the rows that this process holds."""
    return jnp.asarray(np.stack([row for _, row in sorted(local_rows(x).items())]))


def refuse_coupling(optimizer: Any, params: Any, local: set[str]) -> None:
    """Refuses an optimizer through which local gradients would reach shared parameters."""
    if not local:
        return
    named, structure = jax.tree.flatten_with_path(params)
    is_local = [jax.tree_util.keystr(path) in local for path, _ in named]
    traced = []

    def shared_updates(leaves: list[Array], noise: Array) -> list[Array]:
        tree = jax.tree.unflatten(
            structure,
            [
                x + noise.astype(x.dtype) if flag else x
                for x, flag in zip(leaves, is_local, strict=True)
            ],
        )
        inner = optax.with_extra_args_support(optimizer)
        extra = {"value": jnp.float32(0), "grad": tree, "value_fn": optax.tree.sum}
        state = inner.init(tree)
        for _ in range(2):  # the second sees what the first left in the state
            updates, state = inner.update(tree, state, tree, **extra)
        traced.append(True)
        return [x for x, flag in zip(jax.tree.leaves(updates), is_local, strict=True) if not flag]

    # vmap tracks what depends on the noise, and out_axes=None fails for whatever does.
    mapped = jax.vmap(shared_updates, in_axes=(None, 0), out_axes=None)
    try:
        jax.eval_shape(mapped, [leaf for _, leaf in named], jnp.zeros(2))
    except ValueError:
        if not traced:
            raise
        raise ValueError(
            f"The optimizer mixes leaves, as clip_by_global_norm and apply_if_finite do, so the "
            f"local params{min(local)} would make shared parameters differ between replicas. "
            f"Give local and shared leaves an optimizer each with optax.partition."
        ) from None
