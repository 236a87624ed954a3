"""Starts a rank's devices for `gr.init()`.

On GPUs, the only work is to divide a machine's GPUs among its ranks. On CPUs, JAX runs collectives
with the Gloo library, which needs several settings in order to be fast and never to hang.
"""

import contextlib
import ctypes
import importlib.util
import itertools
import math
import os
import platform
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np

from gradreduce.cluster._changes import Changes
from gradreduce.cluster._failure import name_ranks
from gradreduce.core import jax_private
from gradreduce.core.compilation_cache import disable_cache_if_unsafe

_GPU_DRIVERS = ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg")  # NVIDIA, AMD, and WSL.
_GPU_VARIABLES = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")
_GPU_OPTIONS = ("jax_cuda_visible_devices", "jax_rocm_visible_devices")
_TIMEOUT_FLAG = "--xla_cpu_collective_timeout_seconds"
# XLA's error does not name the missing rank, so its timeout expires this much after ours.
_XLA_MARGIN_SECONDS = 2
# The parameters of `mallopt`, from glibc's malloc.h.
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8
_KEPT_BYTES = 2**30  # The most freed memory that the process holds on to.
_OLD_GLIBC_MMAP_LIMIT = 2**25  # Older versions of glibc refuse a higher threshold.


@contextlib.contextmanager
def batch_scheduling() -> Iterator[None]:
    """Threads that start in this block get Linux's SCHED_BATCH, and so preempt no other thread.

    Gloo's socket thread otherwise preempts the thread that woke it, and then spins on a lock which
    that thread holds. On a shared core, this wastes some milliseconds in every collective.
    """
    is_changed = False
    if hasattr(os, "SCHED_BATCH") and os.sched_getscheduler(0) == os.SCHED_OTHER:
        with contextlib.suppress(OSError):  # A sandbox may forbid it.
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
            is_changed = True
    try:
        yield
    finally:
        if is_changed:
            os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))


def will_run_on_cpu() -> bool:
    """Predicts whether JAX will choose the CPU. Asking JAX would start its devices too early."""
    if platforms := jax.config.values["jax_platforms"]:
        return bool(platforms.split(",")[0] == "cpu")
    has_gpu = any(map(os.path.exists, _GPU_DRIVERS)) and importlib.util.find_spec("jax_plugins")
    return not has_gpu and not jax_private.will_run_on_tpu()


def keep_freed_memory() -> None:
    """Makes malloc keep a step's freed buffers, which saves the next step from page faults.

    Call it before JAX starts its threads, or each will already have a malloc arena of its own.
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


def start(interface: str | None, own_ip: str | None, timeout: float, changes: Changes) -> bool:
    """Starts the devices, and returns whether they are CPUs. Accelerators are left as they are."""
    if "collective_timeout" in changes and will_run_on_cpu():
        _set_collective_timeout(math.ceil(timeout) + _XLA_MARGIN_SECONDS)
    if "gloo_binding" in changes and (interface or own_ip):
        around = batch_scheduling if "batch_scheduling" in changes else contextlib.nullcontext
        jax_private.bind_gloo(interface, own_ip, around)
    if jax.default_backend() != "cpu":
        return False
    # Source locations are compiled into programs, and Gloo deadlocks when ranks' programs differ.
    if "no_source_locations" in changes and "JAX_TRACEBACK_IN_LOCATIONS_LIMIT" not in os.environ:
        jax.config.update("jax_traceback_in_locations_limit", 0)
    if "no_unsafe_cache" in changes:
        disable_cache_if_unsafe()
    # Gloo connects at the first collective and waits only 30 s, so run one while all are here.
    ones = np.ones(jax.local_device_count(), np.float32)
    jax.pmap(lambda x: jax.lax.psum(x, "devices"), "devices")(ones).block_until_ready()
    return True


def _set_collective_timeout(seconds: int) -> None:
    flags = os.environ.get("XLA_FLAGS", "")
    # XLA_FLAGS may instead hold the name of a file of flags, and then nothing can be appended.
    if _TIMEOUT_FLAG not in flags and flags.strip()[:1] in ("", "-"):
        os.environ["XLA_FLAGS"] = f"{flags} {_TIMEOUT_FLAG}={seconds}".strip()


class GpuView(NamedTuple):
    """What a rank sees of its machine's GPUs."""

    machine: str
    # A scheduler may give each task GPUs of its own and number them all from 0. So two ranks mean
    # the same GPU by the same name only if their namespaces are equal.
    namespace: str
    gpus: list[str] | None  # The names of the visible GPUs, or None if they cannot be found out.
    is_set_by_user: bool = False  # The user has told JAX which GPUs this rank takes.


def gpu_view(machine: str) -> GpuView:
    """Finds this rank's GPUs from device files and variables, without starting a backend."""
    device_files = [p for p in Path("/dev").glob("nvidia[0-9]*") if os.access(p, os.R_OK)]
    gpus = sorted(path.name for path in device_files) or None
    namespace = str(gpus)
    listed = next((os.environ[name] for name in _GPU_VARIABLES if name in os.environ), None)
    if listed is not None:
        entries = [entry.strip() for entry in listed.split(",")]
        gpus = list(itertools.takewhile(lambda e: e not in ("", "-1", "NoDevFiles"), entries))
    # A Slurm task that sees more GPUs than it asked for is not bound to them (--gpu-bind=none).
    asked = re.findall(r"(\d+)(?:,|$)", os.getenv("SLURM_GPUS_PER_TASK", ""))  # as in "h100:2"
    if asked and len(gpus or ()) <= sum(map(int, asked)):
        namespace += f" task {os.getenv('SLURM_PROCID')}"
    has_option = any(jax.config.values[option] != "all" for option in _GPU_OPTIONS)
    return GpuView(machine, namespace, gpus, has_option or bool(os.getenv("JAX_LOCAL_DEVICE_IDS")))


def take_gpus(rank: int, views: list[GpuView]) -> None:
    """Hides from JAX the GPUs that go to other ranks."""
    if share := gpu_share(rank, views):
        for option in _GPU_OPTIONS:
            jax.config.update(option, ",".join(map(str, share)))


def gpu_share(rank: int, views: list[GpuView]) -> list[int] | None:
    """Divides GPUs equally among the ranks that see the same ones, given every rank's view.

    Returns indices into `rank`'s visible GPUs, or None if it keeps them all.
    """
    own = views[rank]
    if own.is_set_by_user or own.gpus == []:
        return None
    seen = [(view.machine, view.namespace, sorted(view.gpus or ())) for view in views]
    sharers = [other for other, theirs in enumerate(seen) if theirs == seen[rank]]
    if len(sharers) == 1:
        return None
    index = sharers.index(rank)
    if own.gpus is None:  # Take one GPU a rank, as JAX does under Slurm. CPU devices ignore this.
        return [index]
    each = len(own.gpus) // len(sharers)
    if each == 0 and not will_run_on_cpu():
        raise RuntimeError(
            f"On {own.machine}, {name_ranks(sharers)} see only {len(own.gpus)} GPU(s) between "
            "them. Start at most one rank a GPU, or run on the CPU with JAX_PLATFORMS=cpu. To "
            "share a GPU on purpose, set JAX_LOCAL_DEVICE_IDS for each rank."
        )
    # The ranks may list the GPUs in different orders, so all of them use the first rank's.
    order = views[sharers[0]].gpus or []
    return sorted(map(own.gpus.index, order[index * each : (index + 1) * each])) or None
