"""Sums inside a loop and beside it, timed so that two ranks reach those sums in opposite orders.

Its arguments are the cache's folder, the way to start, rank 0's address, and the rank.
"""

import contextlib
import json
import sys

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import gradreduce as gr
from gradreduce.core.jax_private import bind_gloo

folder, start, address, rank = sys.argv[1:]
jax.config.update("jax_compilation_cache_dir", folder)
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
if start == "gr.init":
    gr.init()
    total = lambda x: lax.psum(x, "data")  # noqa: E731
else:
    jax.distributed.initialize(
        address,
        2,
        int(rank),
        cluster_detection_method="deactivate",
        coordinator_bind_address=address,
    )
    bind_gloo(None, "127.0.0.1", contextlib.nullcontext)  # Tests stay on loopback.
    jnp.zeros(3).block_until_ready()  # From its first program on, JAX has the cache open.
    if start == "jax, turning the cache off too late":
        jax.config.update("jax_enable_compilation_cache", False)
    total = gr.DistributedGradReducer("data", mean=False)


def sums(ones, hundreds, identity):
    large = jnp.ones((1024, 1024)) * ones[0, 0]

    def iteration(_, x):
        is_late = lax.axis_index("data") == 1
        delay = lax.cond(is_late, lambda: (large @ large)[:2, :8].ravel(), lambda: large[0, :16])
        return total(x + 0 * delay)

    looped = lax.fori_loop(0, 2, iteration, ones[0, :16])
    beside = total(hundreds[0, :16] + 0 * (jnp.tanh(hundreds @ identity) @ identity).sum())
    # XLA:CPU runs operations side by side only when many are ready.
    return looped, beside, [jnp.sin(identity + i) for i in range(12)]


mesh = Mesh(jax.devices(), ("data",))
run = jax.jit(jax.shard_map(sums, mesh=mesh, in_specs=P(), out_specs=P(), check_vma=False))
ones, identity = np.ones((256, 256), np.float32), np.eye(256, dtype=np.float32)
arrays = jax.make_array_from_process_local_data(
    NamedSharding(mesh, P()), (ones, 100 * ones, identity)
)
events = []
jax.monitoring.register_event_listener(lambda event, **_: events.append(event))
results = [jax.device_get(run(*arrays)[:2]) for _ in range(50)]
seen = [np.unique(x).tolist() for x in zip(*results, strict=True)]
print(json.dumps({"sums": seen, "is_loaded": "/jax/compilation_cache/cache_hits" in events}))
