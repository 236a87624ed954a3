"""A faster all-gather for two CPU processes.

Gloo's all-gather posts its send before its receive. Two ranks share one connection, so the
notice that one is ready to receive queues behind its own data, and the directions take turns.
Gloo's all-reduce uses both directions at once, and between two ranks it sends as many bytes.
"""

import jax
import jax.numpy as jnp
from jax import Array, lax

from gradreduce.axis import Axis


def is_pair(x: Array, axis: Axis) -> bool:
    """Whether `gather_pair` applies. Checked shard_map could not tell that its result agrees."""
    return (
        axis.size == 2
        and not axis.checked
        and jnp.issubdtype(x.dtype, jnp.unsignedinteger)
        and jax.default_backend() == "cpu"
        and jax.process_count() > 1
    )


def gather_pair(bits: Array, axis: Axis) -> Array:
    """All-gathers unsigned integers: their sum wraps, so the other rank's are sum minus ours."""
    ours = _computed_once(bits)
    theirs = axis.sum(ours) - ours
    is_ours = lax.broadcasted_iota(jnp.int32, (2, *bits.shape), 0) == axis.index()
    return jnp.where(is_ours, ours, theirs)


def _computed_once(bits: Array) -> Array:
    # XLA:CPU would repeat the encoding inside each consumer, through an optimization_barrier
    # too on JAX 0.10. It cannot see through a scatter, which this one does in place.
    return bits.ravel().at[jnp.zeros(2, jnp.int32)].max(0).reshape(bits.shape)
