import os
from pathlib import Path

import jax
import pytest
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

# What depends on the order and fusing of arithmetic, or computes for longer than it compiles.
FULLY_OPTIMISED = (
    "accelerator/*",
    "compression/*",
    "examples/*",
    "image_losses/test_accuracy.py",
    "image_losses/test_properties.py",
    "test_notebooks.py",
)


@pytest.fixture(autouse=True, scope="module")
def skip_code_optimisation(request):
    """On a CPU, leaving out LLVM's passes saves a quarter to two fifths of a test's time.

    XLA's own passes, which decide fusion, memory and collectives, still run.
    """
    flag = "jax_disable_most_optimizations"
    before = jax.config.read(flag)
    with pytest.MonkeyPatch.context() as patch:
        if jax.config.jax_platforms == "cpu" and not any(map(request.path.match, FULLY_OPTIMISED)):
            jax.config.update(flag, True)
            patch.setenv(flag.upper(), "1")  # for the processes that the tests start
        yield
    jax.config.update(flag, before)
