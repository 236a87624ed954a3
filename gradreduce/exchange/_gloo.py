"""Faster ways to use Gloo, which carries the collectives between CPU processes."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from gradreduce.core.axis import Axis
from gradreduce.core.backend import stored_on_cpu

_SMALLEST_ALONE = 128 * 1024


def is_best_alone(nbytes: int, axis: Axis) -> bool:
    """Whether to keep XLA from merging this all-reduce with others, which copies it twice."""
    return nbytes >= _SMALLEST_ALONE and _applies(axis)


def is_pair(x: Array, axis: Axis) -> bool:
    return axis.size == 2 and jnp.issubdtype(x.dtype, jnp.unsignedinteger) and _applies(axis)


def gather_pair(bits: Array, axis: Axis) -> Array:
    """All-gathers unsigned integers: their sum wraps, so the other rank's are sum minus ours.

    Gloo's all-gather posts its send before its receive. Two ranks share one connection, so the
    notice that one is ready to receive queues behind its own data, and the directions take turns.
    Its all-reduce uses both directions at once, and between two ranks it sends as many bytes.
    """
    ours = stored_on_cpu(bits)
    theirs = axis.sum(ours) - ours
    is_ours = lax.broadcasted_iota(jnp.int32, (2, *bits.shape), 0) == axis.index()
    return jnp.where(is_ours, ours, theirs)


def _applies(axis: Axis) -> bool:
    # Checked shard_map would lose track of which results are equal on all replicas.
    return not axis.checked and jax.default_backend() == "cpu" and jax.process_count() > 1
