"""Keeps JAX's persistent compilation cache from corrupting the collectives of CPU processes.

Before JAX 0.12.1, an XLA:CPU program that is loaded from that cache does not order the
collectives inside a loop or a branch against those outside it. Gloo pairs collectives by their
order, so it then adds up unrelated arrays, and reports no error. Devices of one process pair them
by name, so they can only deadlock, and XLA reports that.

JAX 0.12.1 keeps the order, but there a rank that loads a program can hang beside one that compiles
it. Little is lost without the cache: before JAX 0.12.2, only rank 0 finds its programs in it.
"""

import warnings

import jax
from jax.experimental.compilation_cache import compilation_cache

from gradreduce.core import jax_private

_CPU_JOBS_CAN_USE_CACHE = jax.__version_info__ >= (0, 12, 2)


def disable_cache_if_unsafe() -> None:
    """Turns the cache off in a job of several CPU processes, before JAX 0.12.2.

    It does so for all programs. XLA adds collectives of its own, so which programs are at risk is
    known only after they are compiled.
    """
    is_unsafe = (
        not _CPU_JOBS_CAN_USE_CACHE
        and jax.distributed.is_initialized()
        and jax_private.process_id_and_count()[1] > 1
        and jax.default_backend() == "cpu"
    )
    if not is_unsafe:
        return
    was_enabled = jax.config.values["jax_enable_compilation_cache"]
    jax.config.update("jax_enable_compilation_cache", False)
    # JAX reads that option only once, so the cache may be open even if the option was off.
    compilation_cache.reset_cache()
    if was_enabled and jax.config.values["jax_compilation_cache_dir"]:
        warnings.warn(
            f"gradreduce has turned off JAX's compilation cache. With JAX {jax.__version__}, a "
            "program that CPU processes load from it can hang or return wrong sums. Upgrade "
            "to JAX 0.12.2 or later to use the cache, or set "
            "JAX_ENABLE_COMPILATION_CACHE=false to silence this warning.",
            stacklevel=2,
        )
