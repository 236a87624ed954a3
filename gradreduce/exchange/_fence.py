"""Keeps XLA:CPU from repeating a computation inside each of its consumers."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array


def computed_once(x: Array) -> Array:
    """Returns `x`, written out to memory."""
    if jax.default_backend() != "cpu":
        return x
    # JAX 0.10 fuses through an optimization_barrier. No version sees through a scatter, and this
    # one works in place and changes nothing.
    table = jnp.atleast_1d(x)
    nowhere = tuple(np.full(2, size, np.int32) for size in table.shape)
    return table.at[nowhere].add(0, mode="drop").reshape(x.shape)
