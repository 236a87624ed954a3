"""Trains with each named compressor, alone or as a rank, and prints the parameters as JSON."""

import json
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax

import gradreduce as gr

gr.init()


def loss(params, batch, model_state):
    hidden = jnp.tanh(gr.embedding_lookup(params["table"], batch["ids"]) @ params["wide"])
    error = hidden @ params["out"] - batch["y"]
    return jnp.mean(error**2), jnp.mean(batch["y"]) + model_state


def normal(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def trained(compression, mesh):
    # Only rank 0's parameters may count. "wide" is large enough to be sent by itself.
    seed = 10 * gr.rank()
    params = {
        "table": normal(seed, 50, 128),
        "wide": normal(seed + 1, 128, 1030) / 12,
        "out": normal(seed + 2, 1030) / 32,
    }
    reducer = gr.DistributedGradReducer(compression=compression, accumulation_steps=2)
    options = {"rows": lambda batch: {"table": batch["ids"]}, "loss_scale": 8, "mesh": mesh}
    step = gr.TrainStep(loss, optax.sgd(0.01, momentum=0.5), reducer, **options)
    whole = [{"ids": np.arange(i, i + 24) ** 2 % 50, "y": normal(i, 24)} for i in range(4)]
    batches = jax.tree.map(lambda x: np.split(x, gr.size())[gr.rank()], whole)
    state = step.init(params, model_state=0.0, example_batch=batches[0])
    for batch in batches:
        state, metrics = step(state, batch)
    final = step.params(state)
    return {
        "table": np.asarray(final["table"])[:, 0].tolist(),
        "wide": np.asarray(final["wide"]).sum(0).tolist(),
        "out": np.asarray(final["out"]).tolist(),
        "model_state": float(step.model_state(state)),
        "loss": float(metrics.loss),
    }


results = {name: trained(name, None) for name in sys.argv[1:]}
results["mesh"] = trained(sys.argv[1], jax.sharding.Mesh(np.array(jax.devices()), ("data",)))
print(json.dumps(results))
