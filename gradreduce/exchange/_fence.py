"""Keeps XLA:CPU from repeating or merging work.

JAX 0.10 drops an optimization_barrier too early for that. No version sees through a scatter, and
one that is out of bounds works in place and changes nothing.
"""

import jax
import jax.numpy as jnp
from jax import Array, lax


def computed_once(x: Array) -> Array:
    """Returns `x`, written out to memory rather than recomputed inside each of its consumers."""
    return _scattered(x, 0) if jax.default_backend() == "cpu" else x


def ordered(x: Array, after: Array) -> tuple[Array, Array]:
    """Returns both, with the first waiting for the second."""
    # Only a payload is sure to be a temporary, which the scatter need not copy.
    if all(jnp.issubdtype(y.dtype, jnp.unsignedinteger) for y in (x, after)):
        return _scattered(x, (after.ravel()[0] & 1).astype(jnp.int32)), after
    both: tuple[Array, Array] = lax.optimization_barrier((x, after))
    return both


def _scattered(x: Array, beyond: Array | int) -> Array:
    table = jnp.atleast_1d(x)
    nowhere = tuple(jnp.full(2, size + beyond, jnp.int32) for size in table.shape)
    return table.at[nowhere].add(0, mode="drop").reshape(x.shape)
