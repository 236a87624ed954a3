"""Held-out quality with each compressor, over three seeds and four replicas.

python benchmarks/quality.py {digits,text}-{momentum,adam} [--compressors ...] [--tune RATE ...]
python benchmarks/quality.py text-{adam,muon} --tune RATE ... --b1 B1 ... --every N
"""

import argparse
import functools
import itertools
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
    "text-muon": functools.partial(text, "muon", steps=1000),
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


def compare(task: Task, names: list[str], first: float | None) -> None:
    """Each score is shown beside `first`, or without that beside the first compressor's."""
    for name in names:
        found = scores(task, name)
        mean, each = np.mean(found), " ".join(f"{value:.3f}" for value in found)
        first = first or mean
        print(
            f"{name:<10}{mean:8.3f}{mean - first:+8.3f}{mean / first - 1:+8.1%}  ({each})",
            flush=True,
        )


def tuned(
    make_task: Callable[..., Task], rates: list[float], b1s: list[float]
) -> tuple[Any, float]:
    """The settings that give the uncompressed run its lowest held-out loss, and that loss."""
    losses = {}
    for rate, b1 in itertools.product(rates, b1s):
        losses[rate, b1] = np.mean(scores(make_task(rate=rate, b1=b1), "none"))
        print(f"uncompressed, rate {rate:g}, b1 {b1:g}: {losses[rate, b1]:.3f}", flush=True)
    rate, b1 = min(losses, key=losses.get)
    return {"rate": rate, "b1": b1}, losses[rate, b1]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=TASKS)
    parser.add_argument("--compressors", nargs="+", choices=BY_NAME, default=list(BY_NAME))
    parser.add_argument("--tune", nargs="+", type=float, metavar="RATE", help="for the text tasks")
    parser.add_argument("--b1", nargs="+", type=float, default=[0.9], help="for --tune to try")
    parser.add_argument("--every", type=int, metavar="N", help="take local steps, N in a round")
    parser.add_argument("--local-b1", type=float, default=0.5, help="Adam's, with --every")
    parser.add_argument("--local-beta", type=float, default=0.8, help="Muon's, with --every")
    options = parser.parse_args()
    make_task = TASKS[options.task]
    settings, best = tuned(make_task, options.tune, options.b1) if options.tune else ({}, None)
    local = {"b1": options.local_b1, "muon_beta": options.local_beta} if options.every else {}
    task = make_task(**settings | local)
    if options.every:
        task = task._replace(optimizer=gr.LocalSteps(task.optimizer, options.every))
    compare(task, options.compressors, best)
