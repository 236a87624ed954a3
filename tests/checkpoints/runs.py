"""The runs whose checkpoints are stored here, in names that the first release has.

Every number is a small multiple of a power of two, so sums are exact in any order.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from frameworks import nnx_or_skip
from replicas import devices, mesh_of
from user_compressors import RoundingWithResidual

import gradreduce as gr

SAVED_AT, LAST = 3, 6  # micro-steps, in windows of two
REPLICAS = 4
COMPRESSORS = {
    "2bit": "2bit",
    "auto": {"type": "2bit", "threshold": "auto"},
    "int8": "int8",
    "1bit": "1bit",
    "topk": {"type": "topk", "fraction": 0.1},
    "powersgd": {"type": "powersgd", "rank": 1},
    "user": RoundingWithResidual,
}
SHAPE = 8, 32


class Run(NamedTuple):
    state: Any  # a fresh one
    advance: Callable[[Any, int], Any]  # takes the micro-step of that number


def gradients(number, shape=SHAPE):
    """One for each of four replicas. No two in a replica are as large, so top-k has no ties."""
    size = int(np.prod(shape))
    order = (np.arange(size) * 37 + 11 * number + 53 * np.arange(REPLICAS)[:, None]) % size
    return np.float32((order - size / 2 + 0.25) / size).reshape(REPLICAS, *shape)


def compressors(replicas=REPLICAS):
    """Each stateful compressor on a leaf of its own, with a key, model state and a loss scale."""

    def loss(params, x, *, key, model_state):
        drawn = jax.random.randint(key, (), 0, 64).astype(jnp.float32)
        return sum((w * x).sum() for w in params.values()), {"drawn": model_state["drawn"] + drawn}

    reducer = gr.DistributedGradReducer(
        compression=lambda path, leaf: COMPRESSORS[path[0].key], accumulation_steps=2
    )
    scale = gr.DynamicLossScale(initial_scale=8, window=2)
    step = gr.TrainStep(loss, optax.sgd(1), reducer, loss_scale=scale, mesh=mesh_of(replicas))
    params = {name: np.zeros(SHAPE, np.float32) for name in COMPRESSORS}
    state = step.init(params, key=jax.random.key(7), model_state={"drawn": np.float32(0)})
    return Run(state, lambda state, number: step(state, gradients(number)[:replicas])[0])


def weighted(replicas=REPLICAS):
    """Uneven weights, under momentum."""

    def loss(params, batch):
        return (params["w"] * batch["x"]).sum()

    step = gr.TrainStep(
        loss,
        optax.sgd(1, momentum=0.5),
        gr.DistributedGradReducer(compression="2bit", accumulation_steps=2),
        weight_fn=lambda batch: batch["count"].sum(),
        mesh=mesh_of(replicas),
    )

    def advance(state, number):
        counts = np.roll(np.float32([4, 0, 1, 3]), number)[:replicas]
        return step(state, {"x": 4 * gradients(number, (8,))[:replicas], "count": counts})[0]

    return Run(step.init({"w": np.zeros(8, np.float32), "ids": np.int32([3, 1])}), advance)


def frozen(replicas=REPLICAS):
    """A leaf that the optimizer freezes."""
    labels = {"base": "frozen", "head": "trained"}
    step = gr.TrainStep(
        lambda params, x: (params["base"] * params["head"] * x).sum(),
        optax.multi_transform({"frozen": optax.set_to_zero(), "trained": optax.sgd(1)}, labels),
        gr.DistributedGradReducer(compression="2bit", accumulation_steps=2),
        mesh=mesh_of(replicas),
    )
    state = step.init({"base": np.full(8, 4, np.float32), "head": np.ones(8, np.float32)})
    return Run(state, lambda state, number: step(state, gradients(number, (8,))[:replicas])[0])


def nnx_optimizer(replicas=REPLICAS):
    """A model with dropout and its `nnx.Optimizer`, in a pmapped step of the user's own."""
    nnx = nnx_or_skip()
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(
        nnx.Dropout(0.5, rngs=rngs), nnx.Linear(8, 1, kernel_init=nnx.initializers.zeros, rngs=rngs)
    )
    reducer = gr.DistributedGradReducer(compression="2bit", accumulation_steps=2)
    inner = gr.DistributedOptimizer(optax.sgd(1, momentum=0.5), reducer)
    graph, start = nnx.split((model, nnx.Optimizer(model, inner, wrt=nnx.Param)))

    def step(state, x):
        model, optimizer = nnx.merge(graph, state)
        optimizer.update(model, nnx.grad(lambda model: model(x).sum())(model))
        return nnx.state((model, optimizer))

    mapped = jax.pmap(step, "data", devices=devices(replicas))
    return Run(
        gr.replicate(start, devices(replicas)),
        lambda state, number: mapped(state, 4 * gradients(number, (8,))[:replicas]),
    )


RUNS = {run.__name__: run for run in (compressors, weighted, frozen, nnx_optimizer)}


def advanced(run, state, first, last):
    for number in range(first, last + 1):
        state = jax.block_until_ready(run.advance(state, number))
    return state


def on_host(state):
    """Each leaf by its path, with random keys as their data."""

    def plain(x):
        is_key = jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key)
        return np.array(jax.random.key_data(x) if is_key else x)

    return {jax.tree_util.keystr(path): plain(x) for path, x in jax.tree.leaves_with_path(state)}
