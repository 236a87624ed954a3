"""Prepares a rank's devices: its share of the GPUs, and what collectives between CPUs need."""

import contextlib
import ctypes
import importlib.util
import math
import os
import platform
from collections.abc import Iterator
from pathlib import Path

import jax
import numpy as np

from gradreduce.core import jax_private

_GPU_OPTIONS = ("jax_cuda_visible_devices", "jax_rocm_visible_devices")
_TIMEOUT_FLAG = "--xla_cpu_collective_timeout_seconds"
# From glibc's malloc.h.
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8
_KEPT_BYTES = 2**30
_OLD_GLIBC_MMAP_LIMIT = 2**25


@contextlib.contextmanager
def new_threads_do_not_preempt() -> Iterator[None]:
    """Threads started here wait for their turn when they wake.

    Gloo's socket thread spins while the thread that it has just preempted holds a lock. Where
    the two share a core, that wastes a time slice of some milliseconds in every collective.
    """
    is_changed = False
    if hasattr(os, "SCHED_BATCH") and os.sched_getscheduler(0) == os.SCHED_OTHER:
        with contextlib.suppress(OSError):  # a sandbox may forbid it
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
            is_changed = True
    try:
        yield
    finally:
        if is_changed:
            os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))


def will_run_on_cpu() -> bool:
    """Tells without starting a backend."""
    if platforms := jax.config.values["jax_platforms"]:
        return bool(platforms.split(",")[0] == "cpu")
    return not any(map(importlib.util.find_spec, ("jax_plugins", "libtpu")))


def keep_freed_memory() -> None:
    """Stops glibc from unmapping a step's buffers, which the next step would fault in again.

    It must come before JAX starts its threads, each of which would get an arena of its own.
    """
    is_set_by_user = "glibc.malloc." in os.environ.get("GLIBC_TUNABLES", "") or any(
        name.startswith("MALLOC_") for name in os.environ
    )
    if is_set_by_user or platform.libc_ver()[0] != "glibc":
        return
    mallopt = ctypes.CDLL(None).mallopt
    if not mallopt(_M_MMAP_THRESHOLD, _KEPT_BYTES):
        mallopt(_M_MMAP_THRESHOLD, _OLD_GLIBC_MMAP_LIMIT)
    mallopt(_M_TRIM_THRESHOLD, _KEPT_BYTES)
    # A thread's own arena would map anything above 64 MiB afresh, whatever the thresholds.
    mallopt(_M_ARENA_MAX, 1)


def start(interface: str | None, address: str | None, timeout: float) -> None:
    """Starts the devices so that CPU collectives cannot hang. Accelerators need none of this."""
    flags = os.environ.get("XLA_FLAGS", "")
    # A value that is no flag names a file of flags, to which nothing can be appended.
    if will_run_on_cpu() and _TIMEOUT_FLAG not in flags and flags.strip()[:1] in ("", "-"):
        # A little later than our own timeouts, whose errors name the rank.
        os.environ["XLA_FLAGS"] = f"{flags} {_TIMEOUT_FLAG}={math.ceil(timeout) + 2}".strip()
    if interface or address:
        jax_private.bind_gloo(interface, address, around=new_threads_do_not_preempt)
    if jax.default_backend() != "cpu":
        return
    # Source locations are compiled into programs, and Gloo deadlocks when ranks' programs differ.
    if "JAX_TRACEBACK_IN_LOCATIONS_LIMIT" not in os.environ:
        jax.config.update("jax_traceback_in_locations_limit", 0)
    # Gloo connects at the first collective and waits only 30 s, so run one while all are here.
    ones = np.ones(jax.local_device_count(), np.float32)
    jax.pmap(lambda x: jax.lax.psum(x, "devices"), "devices")(ones).block_until_ready()


def take_gpus(local_rank: int, local_size: int) -> None:
    """Hides the other ranks' GPUs from JAX."""
    if share := gpu_share(local_rank, local_size):
        for option in _GPU_OPTIONS:
            jax.config.update(option, ",".join(map(str, share)))


def gpu_share(local_rank: int, local_size: int) -> list[int] | None:
    """This rank's GPUs, numbered among the visible ones, or None to leave JAX's choice alone."""
    is_chosen = any(jax.config.values[option] != "all" for option in _GPU_OPTIONS)
    is_chosen |= any(os.getenv(name) for name in ("JAX_LOCAL_DEVICE_IDS", "SLURM_GPUS_PER_TASK"))
    if local_size == 1 or is_chosen:
        return None
    count = _visible_gpu_count()
    if count is None:
        return [local_rank]  # JAX's own rule under a launcher. It means nothing to a CPU.
    # With fewer GPUs than ranks, the scheduler has already given each rank its own.
    each = count // local_size
    return list(range(local_rank * each, (local_rank + 1) * each)) or None


def _visible_gpu_count() -> int | None:
    for name in ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"):
        if name in os.environ:
            return len([entry for entry in os.environ[name].split(",") if entry.strip()])
    return len(list(Path("/dev").glob("nvidia[0-9]*"))) or None
