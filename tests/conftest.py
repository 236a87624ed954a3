import collections
import os

import jax
import pytest
from hypothesis import HealthCheck, settings

# Eight CPU devices stand in for replicas, unless JAX_PLATFORMS asks for an accelerator.
jax.config.update("jax_platforms", os.environ.get("JAX_PLATFORMS") or "cpu")
jax.config.update("jax_num_cpu_devices", 8)

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")

# Compiling dominates these tests. `make test` runs every n-th case of each, and the rest are slow.
STRIDES = {
    "bprop/test_collectives.py": 5,
    "bprop/test_mirrors.py": 5,
    "cluster/test_failures.py": 3,
    "compression/test_algorithms.py": 3,
    "compression/test_contract.py": 11,
    "compression/test_kernels.py": 5,
    "image_losses/test_accuracy.py": 3,
    "image_losses/test_inputs.py": 3,
    "image_losses/test_properties.py": 3,
    "image_losses/test_transformations.py": 3,
    "reducer/test_accumulation.py": 5,
    "reducer/test_dense.py": 5,
    "reducer/test_rows.py": 3,
    "reducer/test_wrap.py": 3,
    "training/": 3,
}


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    seen = collections.Counter()
    for item in items:
        if item.get_closest_marker("slow"):
            continue
        test = item.nodeid.partition("[")[0].removeprefix("tests/")
        stride = next((n for prefix, n in STRIDES.items() if test.startswith(prefix)), 1)
        if seen[test] % stride:
            item.add_marker(pytest.mark.slow)
        seen[test] += 1
