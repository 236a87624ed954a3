"""Compiled exchanges over all devices of the job, ready to be timed."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import Array, lax

from gradreduce.cli._bench._presets import Shapes
from gradreduce.reducer import DistributedGradReducer

AXIS = "data"


def random_gradients(shapes: Shapes) -> list[Array]:
    """Standard normal values, different on each replica."""
    rng = np.random.default_rng(jax.process_index())
    count = jax.local_device_count()
    arrays = [rng.standard_normal((count, *shape), np.float32) for shape in shapes]
    placed: list[Array] = jax.pmap(lambda x: x)(arrays)
    return placed


def plain_mean(grads: Any) -> Callable[[], Any]:
    mean = jax.pmap(lambda grads: lax.pmean(grads, AXIS), AXIS)
    return lambda: mean(grads)


def repeated_update(reducer: DistributedGradReducer, grads: Any) -> Callable[[], Any]:
    """Each call is a whole `update`, with its state donated as in a training step."""
    update = jax.pmap(reducer.update, AXIS, donate_argnums=1)
    state = jax.pmap(reducer.init, AXIS)(grads)

    def call() -> Any:
        nonlocal state
        reduced, state = update(grads, state)
        return reduced, state

    return call
