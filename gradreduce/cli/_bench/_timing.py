"""Side-by-side timing, in one process or several."""

import platform
import random
import statistics
import time
from collections.abc import Callable, Mapping

import jax
import numpy as np
from jax import lax

_largest = jax.pmap(lambda x: lax.pmax(x, "devices"), "devices")


def median_ms(
    contenders: Mapping[str, Callable[[], object]], rounds: int = 15, warmup: int = 5
) -> dict[str, float]:
    """Times the contenders in turn, so that a drift in machine speed hits them all alike.

    The warm-up covers compilation and the few calls that the heap takes to reach its size.
    """
    times: dict[str, list[float]] = {name: [] for name in contenders}
    # Each is slowed by the clean-up after the one before, so the order changes, alike on all ranks.
    order = random.Random(0)
    for _ in range(warmup + rounds):
        for name in order.sample(list(contenders), len(contenders)):
            start = time.perf_counter()
            jax.block_until_ready(contenders[name]())
            times[name].append(1e3 * _of_slowest_process(time.perf_counter() - start))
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
