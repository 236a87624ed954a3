"""Prints, for each layout of a step, the kernel's count of bytes over what `step.traffic` reports.

It also prints a diagnosis, and an evaluation of other parameters, both of which span processes.
"""

import json

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from sockets import bytes_received

import gradreduce as gr

STEPS = 4  # a whole number of windows and of rounds

gr.init()
mesh = Mesh(np.array(jax.devices()), ("data",))
weights = np.random.default_rng(0).normal(0, 0.1, (3, 256, 256)).astype(np.float32)
batch = np.random.default_rng(gr.rank()).normal(size=(512, 256)).astype(np.float32)
split = jax.device_put(weights, NamedSharding(mesh, P(None, "data")))
sgd = optax.sgd(0.1, 0.5)


def loss(weights, x):
    return jnp.mean(jax.lax.scan(lambda h, w: (jnp.tanh(h @ w), None), x, weights)[0] ** 2)


def ratio(first=weights, optimizer=sgd, zero=False, **options):
    reducer = gr.DistributedGradReducer(**options)
    step = gr.TrainStep(loss, optimizer, reducer, shard_optimizer=zero)
    state, _ = jax.block_until_ready(step(step.init(first), batch))
    gr.barrier()
    before = bytes_received()
    gr.barrier()
    for _ in range(STEPS):
        state, _ = jax.block_until_ready(step(state, batch))
    # What all ranks received is what all sent.
    counted = np.mean(gr.allgather_object(bytes_received() - before)) / STEPS
    return counted / step.traffic(state, batch).bytes_per_step


ratios = {
    "replicated": ratio(),
    "ZeRO-1": ratio(zero=True),
    "FSDP": ratio(split),
    "accumulation": ratio(zero=True, accumulation_steps=4, compression="bf16"),
    "local steps": ratio(optimizer=gr.LocalSteps(sgd, 2), compression="int4"),
}

reducer = gr.DistributedGradReducer(compression="2bit", allreduce_filter=(True, False))
step = gr.TrainStep(lambda w, x: (w[0].sum() + w[1]) * x.mean(), sgd, reducer)
state, own = step.init((np.zeros(32, "f"), 0.0)), np.float32([1 + 2 * gr.rank()])
others = np.full(32, 2, "f"), own
value = step.evaluate(state, lambda w, x: w[0].mean() * w[1] * x, [own], params=others)
found = {"ratios": ratios, "error": step.diagnose(state, own).error, "value": value}
try:
    step.evaluate(state, lambda w, x: x, [own], params=(others[0] + gr.rank(), own))
except ValueError as error:
    print(json.dumps(found | {"refusal": str(error)}))
