"""Runs a compressor so that rows of zeros stay zero, and the sum fits the gradient's dtype."""

import jax.numpy as jnp
from jax import Array, lax

from gradreduce.compression._base import Algorithm, Leaf, Outcome
from gradreduce.core.axis import Axis
from gradreduce.exchange import Exchange, Gather, Max, own_part, together


def sum_compressed(algorithm: Algorithm, leaves: list[Leaf], axis: Axis) -> Exchange[list[Outcome]]:
    """Each leaf's sum over `axis`. Whatever is held back from it goes into the residual."""
    masked = [i for i, leaf in enumerate(leaves) if algorithm._disturbs_zero_rows(leaf, axis)]
    masks = yield from together(
        [_used_rows(leaves[i], algorithm._has_residual, axis) for i in masked]
    )
    to_send = list(leaves)
    if algorithm._has_residual:
        # A residual that waits would otherwise set the scale, or use the rank, of the other rows.
        for i, is_used in zip(masked, masks, strict=True):
            residual = jnp.where(is_used, leaves[i].state["residual"], 0)
            to_send[i] = leaves[i]._replace(state=leaves[i].state | {"residual": residual})
    outcomes = yield from algorithm._sum_leaves(to_send, axis)
    for i, is_used in zip(masked, masks, strict=True):
        is_used = jnp.broadcast_to(is_used, leaves[i].grad.shape)
        total, state, finite = outcomes[i]
        if algorithm._has_residual:
            residual = jnp.where(is_used, state["residual"], leaves[i].state["residual"])
            state = state | {"residual": residual}
        total = jnp.where(own_part(is_used, leaves[i].split, axis), total, 0)
        outcomes[i] = Outcome(total, state, finite)
    return [
        _limited(outcome, leaf, axis, algorithm._has_residual)
        for outcome, leaf in zip(outcomes, leaves, strict=True)
    ]


def _used_rows(leaf: Leaf, has_residual: bool, axis: Axis) -> Exchange[Array]:
    """Whether each row along the last axis has a gradient on any replica.

    A residual waits for its row's next gradient, since the noise of the rows in use would keep it
    from ever running out. Where no row is in use there is no such noise, so it is sent.
    """
    own = (leaf.grad != 0).any(-1, keepdims=True)
    has_gradient = own.any()
    if has_residual:
        own |= ~has_gradient & (leaf.state["residual"] != 0).any(-1, keepdims=True)
    # No collective takes a bitwise OR, so it is bits from every replica or one maximum of bytes.
    if Gather.cost(own.size / 8, axis.size) > Max.cost(own.size, axis.size):
        levels = yield Max(own * (1 + has_gradient.astype(jnp.uint8)))
    else:
        bits = yield Gather(jnp.packbits(jnp.append(own, has_gradient)))
        bits = jnp.unpackbits(bits, axis=1, count=own.size + 1)
        levels = (bits[:, :-1] * (1 + bits[:, -1:])).max(0).reshape(own.shape)
    # A row's level is 2 if it has a gradient, and 1 if it has only a residual.
    is_used: Array = levels >= jnp.maximum(levels.max(), 1)
    return is_used


def _limited(outcome: Outcome, leaf: Leaf, axis: Axis, has_residual: bool) -> Outcome:
    if leaf.limit is None:
        return outcome
    total, state, finite = outcome
    clipped = jnp.where(jnp.isfinite(total), jnp.clip(total, -leaf.limit, leaf.limit), total)
    if not has_residual:
        return Outcome(clipped, state, finite)
    if leaf.split is None:  # Every replica has the whole sum, and keeps an equal share.
        residual = state["residual"] + (total - clipped) / axis.size
    else:
        own = own_part(state["residual"], leaf.split, axis) + (total - clipped)
        start = axis.index() * own.shape[leaf.split]
        residual = lax.dynamic_update_slice_in_dim(state["residual"], own, start, leaf.split)
    return Outcome(clipped, state | {"residual": residual}, finite)
