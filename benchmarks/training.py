"""Whole training steps: sparse beside dense embeddings, and what loss scaling costs.

python benchmarks/training.py [sparse] [loss-scale]
"""

import sys
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import gradreduce as gr
from gradreduce.cli._measure import describe_setup, median_ms

REPLICAS, IDS, WIDTH = 2, 4096, 64


def repeated(step: Callable[..., Any], state: Any, batch: Any) -> Callable[[], Any]:
    def call() -> Any:
        nonlocal state
        state, _ = step(state, batch)
        return state

    return call


def embedding_steps(rows: int, dense: bool) -> Callable[[], Any]:
    params = {"table": np.full((rows, WIDTH), 0.1, np.float32)}
    ids = np.random.default_rng(0).integers(0, rows, REPLICAS * IDS, np.int32)
    if not dense:
        step = gr.TrainStep(
            lambda params, ids: jnp.mean(gr.embedding_lookup(params["table"], ids) ** 2),
            gr.rowwise_sgd(0.1),
            rows=lambda ids: {"table": ids},
        )
        return repeated(step, step.init(params), ids)

    def by_hand(table: jax.Array, ids: jax.Array) -> tuple[jax.Array, jax.Array]:
        loss, grad = jax.value_and_grad(lambda table: jnp.mean(table[ids] ** 2))(table)
        return table - 0.1 * jax.lax.pmean(grad, "data"), loss

    mapped = jax.pmap(by_hand, "data", donate_argnums=0)
    return repeated(mapped, gr.replicate(params["table"]), ids.reshape(REPLICAS, IDS))


def time_sparse() -> None:
    contenders = {
        "dense pmean, 1,000,000 rows": embedding_steps(10**6, dense=True),
        "RowTensor, 1,000,000 rows": embedding_steps(10**6, dense=False),
        "RowTensor, 10,000,000 rows": embedding_steps(10**7, dense=False),
    }
    # One after the other: unmapping the dense step's buffers would be charged to the next step.
    times = {name: median_ms({name: step})[name] for name, step in contenders.items()}
    for name, taken in times.items():
        print(f"{name:<30}{taken:8.2f} ms{next(iter(times.values())) / taken:7.1f}x as fast")


def time_loss_scale() -> None:
    def loss(layers: list[jax.Array], x: jax.Array) -> jax.Array:
        for layer in layers:
            x = jnp.tanh(x @ layer)
        return jnp.mean(x**2)

    rng = np.random.default_rng(0)
    layers = list(rng.standard_normal((8, 1024, 1024), np.float32) / 32)
    for compression in ("none", "2bit"):
        reducer = gr.DistributedGradReducer(compression=compression)
        for size in (8, 256):
            batch = rng.standard_normal((REPLICAS * size, 1024), np.float32)
            contenders = {}
            for scale in (None, "dynamic"):
                step = gr.TrainStep(loss, optax.adam(1e-4), reducer, loss_scale=scale)
                contenders[str(scale)] = repeated(step, step.init(layers), batch)
            plain, scaled = median_ms(contenders).values()
            print(
                f"{compression}, {size} examples a replica: {plain:.1f} ms, "
                f"with a loss scale {scaled:.1f} ms, {scaled / plain:.2f}x"
            )


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", REPLICAS)
    print(describe_setup())
    sections = {"sparse": time_sparse, "loss-scale": time_loss_scale}
    for section in sys.argv[1:] or sections:
        sections[section]()
