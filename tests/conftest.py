import os
from pathlib import Path

import jax
from hypothesis import HealthCheck, settings

# Eight CPU devices stand in for replicas, unless JAX_PLATFORMS asks for an accelerator.
jax.config.update("jax_platforms", os.environ.get("JAX_PLATFORMS") or "cpu")
jax.config.update("jax_num_cpu_devices", 8)

# Compiling dominates the tests, and many of them compile the same programs.
CACHE = os.environ.get("JAX_COMPILATION_CACHE_DIR") or Path(__file__).parents[1] / ".jax_cache"
jax.config.update("jax_compilation_cache_dir", str(CACHE))
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")
