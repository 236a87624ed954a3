"""Held-out quality with each compressor, over three seeds and four replicas.

python benchmarks/quality.py {digits,text}-{momentum,adam} [--compressors ...] [--tune RATE ...]
"""

import argparse
import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import optax
from quality_tasks import Task, digits, text

import gradreduce as gr
from gradreduce.compression._registry import BY_NAME

REPLICAS, SEEDS = 4, 3
TASKS = {
    "digits-momentum": functools.partial(digits, "momentum"),
    "digits-adam": functools.partial(digits, "adam"),
    "text-momentum": functools.partial(text, "momentum", steps=3000),
    "text-adam": functools.partial(text, "adam", steps=1000),
}


def reducer_for(name: str) -> gr.DistributedGradReducer:
    compression = gr.compression.TwoBit("auto") if name == "2bit" else name
    return gr.DistributedGradReducer(compression=compression)


def scores(task: Task, name: str) -> list[float]:
    """One for each seed. A whole run is one program, with its replicas under vmap."""
    optimizer = gr.DistributedOptimizer(task.optimizer, reducer_for(name))

    def step(carry: Any, batch: Any) -> Any:
        params, state = carry
        updates, state = optimizer.update(jax.grad(task.loss)(params, batch), state, params)
        return (optax.apply_updates(params, updates), state), None

    @jax.jit
    @functools.partial(jax.vmap, in_axes=(None, 1), axis_name="data")
    def train(params: Any, batches: Any) -> jax.Array:
        return task.score(jax.lax.scan(step, (params, optimizer.init(params)), batches)[0][0])

    def score(rng: np.random.Generator) -> float:
        params, batches = task.init(rng), [task.batch(rng) for _ in range(task.steps)]
        parts = jax.tree.map(lambda *xs: np.stack([np.split(x, REPLICAS) for x in xs]), *batches)
        return float(train(params, parts)[0])

    return [score(np.random.default_rng(seed)) for seed in range(SEEDS)]


def compare(task: Task, names: list[str]) -> None:
    first = None
    for name in names:
        found = scores(task, name)
        mean, each = np.mean(found), " ".join(f"{value:.3f}" for value in found)
        first = first or mean
        print(
            f"{name:<10}{mean:8.3f}{mean - first:+8.3f}{mean / first - 1:+8.1%}  ({each})",
            flush=True,
        )


def tuned(make_task: Callable[..., Task], rates: list[float]) -> Task:
    """The task at the rate that gives the uncompressed run its lowest held-out loss."""
    losses = {rate: np.mean(scores(make_task(rate=rate), "none")) for rate in rates}
    print("uncompressed:", ", ".join(f"{loss:.3f} at {rate:g}" for rate, loss in losses.items()))
    return make_task(rate=min(losses, key=losses.get))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=TASKS)
    parser.add_argument("--compressors", nargs="+", choices=BY_NAME, default=list(BY_NAME))
    parser.add_argument("--tune", nargs="+", type=float, metavar="RATE", help="for the text tasks")
    options = parser.parse_args()
    make_task = TASKS[options.task]
    compare(tuned(make_task, options.tune) if options.tune else make_task(), options.compressors)
