"""Measures each compressor's time, bytes and error beside plain `pmean`."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from gradreduce.cli._bench._exchanges import AXIS, plain_mean, random_gradients, repeated_update
from gradreduce.cli._bench._presets import Shapes
from gradreduce.cli._bench._timing import median_ms
from gradreduce.reducer import DistributedGradReducer

BASELINE = "pmean"


class Measurement(NamedTuple):
    name: str
    time_ms: float
    speedup: float
    bytes_per_step: int
    error: float  # of the first step's result, relative to the exact mean


def measure(shapes: Shapes, compressors: Mapping[str, Any], rounds: int) -> list[Measurement]:
    """The baseline, then each compressor. Every process must call it."""
    grads = random_gradients(shapes)
    like = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes]
    baseline = plain_mean(grads)
    found, baseline_times = [], []
    # One at a time, each beside the baseline, so that only one set of residuals is in memory.
    for name, compressor in compressors.items():
        reducer = DistributedGradReducer(AXIS, compression=compressor)
        update = repeated_update(reducer, grads)
        error = _relative_error(update()[0], baseline())
        times = median_ms({BASELINE: baseline, name: update}, rounds, warmup=3)
        traffic = reducer.traffic(like, jax.device_count())
        found.append((name, times[name], traffic.bytes_per_step, error))
        baseline_times.append(times[BASELINE])
    plain = float(np.median(baseline_times))
    found.insert(0, (BASELINE, plain, traffic.uncompressed_bytes_per_step, 0))
    return [Measurement(name, time, plain / time, sent, error) for name, time, sent, error in found]


def _relative_error(reduced: list[Array], exact: list[Array]) -> float:
    wrong, whole = np.asarray(_squared_norms(reduced, exact))[0]
    return math.sqrt(wrong / whole)


@jax.pmap
def _squared_norms(reduced: list[Array], exact: list[Array]) -> Array:
    norms = [
        jnp.stack([jnp.sum(lax.square(a - b)), jnp.sum(lax.square(b))])
        for a, b in zip(reduced, exact, strict=True)
    ]
    return jnp.sum(jnp.stack(norms), axis=0)
