import os

import jax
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
