"""Side-by-side timing of exchanges over all devices of a job, with their bytes and error."""

import functools
import platform
import random
import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from gradreduce.cli._progress import Progress
from gradreduce.cli._shapes import Shapes
from gradreduce.reducer import DistributedGradReducer

AXIS = "data"
BASELINE = "pmean"

_largest = jax.pmap(lambda x: lax.pmax(x, AXIS), AXIS)


class Measurement(NamedTuple):
    name: str
    time_ms: float
    speedup: float
    bytes_per_step: int
    error: float  # of the median row of the first step's result, relative to the exact mean


def measure(shapes: Shapes, compressors: Mapping[str, Any], rounds: int) -> list[Measurement]:
    """The baseline, then each compressor. Every process must call it."""
    progress = Progress()
    progress.begin("Making the gradients")
    grads = _made_uneven(random_gradients(shapes))
    like = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes]
    baseline = plain_mean(grads)
    found, baseline_times = [], []
    # One at a time, each beside the baseline, so that only one set of residuals is in memory.
    for number, (name, compressor) in enumerate(compressors.items(), start=1):
        progress.begin(f"Measuring {name} ({number} of {len(compressors)})")
        reducer = DistributedGradReducer(AXIS, compression=compressor)
        update = repeated_update(reducer, grads)
        error = float(np.median(np.asarray(_row_errors(update()[0], baseline()))[0]))
        times = median_ms(
            {BASELINE: baseline, name: update}, rounds, warmup=3, count=progress.count
        )
        traffic = reducer.traffic(like, jax.device_count())
        found.append((name, times[name], traffic.bytes_per_step, error))
        baseline_times.append(times[BASELINE])
    plain = float(np.median(baseline_times))
    found.insert(0, (BASELINE, plain, traffic.uncompressed_bytes_per_step, 0))
    return [Measurement(name, time, plain / time, sent, error) for name, time, sent, error in found]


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


def median_ms(
    contenders: Mapping[str, Callable[[], object]],
    rounds: int = 15,
    warmup: int = 5,
    count: Callable[[int, int], None] = lambda done, total: None,
) -> dict[str, float]:
    """Times the contenders in turn, so that a drift in machine speed hits them all alike.

    The warm-up covers compilation and the few calls that the heap takes to reach its size.
    After each call, `count` is told how many are done, and of how many.
    """
    times: dict[str, list[float]] = {name: [] for name in contenders}
    # Each is slowed by the clean-up after the one before, so the order changes, alike on all ranks.
    order = random.Random(0)
    for _ in range(warmup + rounds):
        for name in order.sample(list(contenders), len(contenders)):
            start = time.perf_counter()
            jax.block_until_ready(contenders[name]())
            seconds = time.perf_counter() - start
            # This comes before the processes line up, so that none waits for it on the clock.
            count(sum(map(len, times.values())) + 1, (warmup + rounds) * len(contenders))
            times[name].append(1e3 * _of_slowest_process(seconds))
    return {name: statistics.median(runs[warmup:]) for name, runs in times.items()}


def _of_slowest_process(seconds: float) -> float:
    """It also lines the processes up for the next contender."""
    if jax.process_count() == 1:
        return seconds
    return float(np.asarray(_largest(np.full(jax.local_device_count(), seconds, np.float32)))[0])


def describe_setup() -> str:
    """The versions and devices that a figure belongs to."""
    devices, processes = jax.devices(), jax.process_count()
    return (
        f"JAX {jax.__version__}, Python {platform.python_version()}, "
        f"{len(devices)} x {devices[0].device_kind}"
        f"{f' in {processes} processes' if processes > 1 else ''}"
    )


def _as_rows(x: Array) -> tuple[Array, Array]:
    """`x` as a matrix, and the typical size of its values: rows and columns fall off as 1/i."""
    if x.ndim < 2 or x.size == 0:
        return x.reshape(1, x.size), jnp.ones((1, 1), x.dtype)
    matrix = x.reshape(-1, x.shape[-1])
    rows, columns = (jnp.arange(1, count + 1, dtype=x.dtype) for count in matrix.shape)
    return matrix, 1 / jnp.outer(rows, columns)


@functools.partial(jax.pmap, donate_argnums=0)
def _made_uneven(grads: list[Array]) -> list[Array]:
    return [jnp.multiply(*_as_rows(x)).reshape(x.shape) for x in grads]


@jax.pmap
def _row_errors(reduced: list[Array], exact: list[Array]) -> Array:
    """Each value counts beside its own typical size, as it does once Adam has rescaled it."""

    def norms(x: Array) -> Array:
        norms: Array = jnp.linalg.norm(jnp.divide(*_as_rows(x)), axis=1)
        return norms

    pairs = zip(reduced, exact, strict=True)
    return jnp.concatenate([norms(a - b) / norms(b) for a, b in pairs if b.size])
