"""Trains with each named compressor on a leaf of its own, and prints the parameters as JSON."""

import json
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax

import gradreduce as gr


def loss(params, batch, model_state):
    rows = gr.embedding_lookup(params["table"], batch["ids"])
    hidden = jnp.tanh(rows @ sum(params["wide"].values()))
    error = hidden @ params["out"] - batch["y"]
    return jnp.mean(error**2), jnp.mean(batch["y"]) + model_state


def normal(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def trained(names, mesh):
    # Only rank 0's parameters may count. "wide" is large enough to be sent by itself.
    seed = 10 * gr.rank()
    params = {
        "table": normal(seed, 50, 128),
        "wide": dict.fromkeys(names, normal(seed + 1, 128, 1030) / 12 / len(names)),
        "out": normal(seed + 2, 1030) / 32,
    }
    reducer = gr.DistributedGradReducer(
        compression=lambda path, _: path[1].key if "wide" in path else names[0],
        accumulation_steps=2,
    )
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
        **{name: np.asarray(x).sum(0).tolist() for name, x in final["wide"].items()},
        "out": np.asarray(final["out"]).tolist(),
        "model_state": float(step.model_state(state)),
        "loss": float(metrics.loss),
    }


if __name__ == "__main__":
    gr.init()
    mesh = jax.sharding.Mesh(np.array(jax.devices()), ("data",)) if sys.argv[1] == "mesh" else None
    print(json.dumps(trained(sys.argv[2:], mesh)))
