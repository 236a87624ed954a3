"""Side-by-side timing, shared by the benchmarks."""

import platform
import statistics
import time
from collections.abc import Callable, Mapping

import jax


def median_ms(
    contenders: Mapping[str, Callable[[], object]], rounds: int = 15, warmup: int = 2
) -> dict[str, float]:
    """Times the contenders in turn, so that a drift in machine speed hits them all alike."""
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(warmup + rounds):
        for name, run in contenders.items():
            start = time.perf_counter()
            jax.block_until_ready(run())
            times[name].append(1e3 * (time.perf_counter() - start))
    return {name: statistics.median(runs[warmup:]) for name, runs in times.items()}


def describe_setup() -> str:
    """The versions and devices that a figure belongs to."""
    devices = jax.devices()
    return (
        f"JAX {jax.__version__}, Python {platform.python_version()}, "
        f"{len(devices)} x {devices[0].device_kind}"
    )
