"""Process settings without which collectives between CPU processes are several times slower."""

import contextlib
import ctypes
import importlib.util
import os
import platform
from collections.abc import Iterator

import jax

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
