"""Shares a machine's cores and GPUs among its ranks."""

import os
from collections.abc import Sequence
from pathlib import Path

import jax


def even_share(items: Sequence[int], index: int, count: int) -> list[int] | None:
    """The `index`-th of `count` equal runs of `items`, or None if there are too few."""
    each = len(items) // count
    return list(items[index * each : (index + 1) * each]) or None


def usable_cores() -> list[int]:
    """The logical cores that this process may use, with hardware threads of one core adjacent."""
    if not hasattr(os, "sched_getaffinity"):
        return []
    return sorted(os.sched_getaffinity(0), key=_position)


def _position(core: int) -> tuple[int, int, int]:
    topology = Path(f"/sys/devices/system/cpu/cpu{core}/topology")
    try:
        package = int((topology / "physical_package_id").read_text())
        return package, int((topology / "core_id").read_text()), core
    except (OSError, ValueError):
        return 0, 0, core


def gpu_share(local_rank: int, local_size: int) -> list[int] | None:
    """This rank's GPUs, numbered among the visible ones, or None to leave JAX's choice alone."""
    if local_size == 1 or _gpus_are_chosen():
        return None
    count = _visible_gpu_count()
    if count is None:
        return [local_rank]  # JAX's own rule under a launcher. It means nothing to a CPU.
    # With fewer GPUs than ranks, the scheduler has already given each rank its own.
    return even_share(range(count), local_rank, local_size)


def _gpus_are_chosen() -> bool:
    options = ("jax_cuda_visible_devices", "jax_rocm_visible_devices")
    variables = ("JAX_LOCAL_DEVICE_IDS", "SLURM_GPUS_PER_TASK", *map(str.upper, options))
    by_option = any(jax.config.values[option] != "all" for option in options)
    return by_option or any(name in os.environ for name in variables)


def _visible_gpu_count() -> int | None:
    for name in ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"):
        if name in os.environ:
            return len([entry for entry in os.environ[name].split(",") if entry.strip()])
    return len(list(Path("/dev").glob("nvidia[0-9]*"))) or None
