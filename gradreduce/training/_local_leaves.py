"""Parameters that `allreduce_filter` keeps local to each replica."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from gradreduce.reducer import DistributedGradReducer
from gradreduce.training._replicas import local_rows


def local_keys(reducer: DistributedGradReducer, params: Any) -> set[str]:
    return {rule.key for rule in reducer._plan(params).rules if not rule.is_shared}


def stacked_by_replica(x: Array) -> Array:
    """A copy of the rows that this process holds."""
    return jnp.asarray(np.stack([row for _, row in sorted(local_rows(x).items())]))
