"""Peak memory of one call, as the operating system counts it. Needs Linux and glibc."""

import ctypes
import os
import re
import time
from collections.abc import Callable
from pathlib import Path

M_MMAP_THRESHOLD = -3
SMALLEST_COUNTED_BYTES = 64 * 1024


def return_freed_memory() -> None:
    """Stops this process and its children from reusing freed memory unseen. It slows them."""
    ctypes.CDLL("libc.so.6").mallopt(M_MMAP_THRESHOLD, SMALLEST_COUNTED_BYTES)
    os.environ["MALLOC_MMAP_THRESHOLD_"] = str(SMALLEST_COUNTED_BYTES)


def peak_mib(run: Callable[[], object]) -> float:
    """How far resident memory rises during `run`, its results included."""
    time.sleep(0.2)  # XLA frees the last call's temporaries on another thread.
    Path("/proc/self/clear_refs").write_text("5")  # Resets the high-water mark.
    before = _status_kib("VmRSS")
    run()
    return (_status_kib("VmHWM") - before) / 1024


def _status_kib(field: str) -> int:
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])
