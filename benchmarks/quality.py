"""Held-out quality with each compressor, over three seeds and four replicas.

python benchmarks/quality.py {digits,text}-{momentum,adam} [--compressors ...]
python benchmarks/quality.py text-momentum --plot FILE     loss against wall-clock time at 1 Gbit/s
"""

import argparse
import functools
import time
from collections.abc import Iterator
from typing import Any

import jax
import link
import numpy as np
import optax
from quality_tasks import Task, digits, text

import gradreduce as gr
from gradreduce.compression._registry import BY_NAME

REPLICAS, SEEDS, POINTS = 4, 3, 10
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
        print(f"{name:<10}{mean:8.3f}{mean - first:+8.3f}{mean / first - 1:+8.1%}  ({each})")


def timed_curve(task: Task, name: str) -> Iterator[tuple[float, float]]:
    """The seconds spent in steps so far, and the score, at even intervals."""
    step, score = gr.TrainStep(task.loss, task.optimizer, reducer_for(name)), jax.jit(task.score)
    rng, seconds = np.random.default_rng(0), 0.0
    params = task.init(rng)

    def own_batch() -> Any:
        return jax.tree.map(lambda x: np.split(x, gr.size())[gr.rank()], task.batch(rng))

    jax.block_until_ready(step(step.init(params), own_batch()))  # compiles
    state = step.init(params)
    for _ in range(POINTS):
        gr.barrier()
        start = time.perf_counter()
        for _ in range(task.steps // POINTS):
            state, _ = step(state, own_batch())
        jax.block_until_ready(state)
        seconds += time.perf_counter() - start
        yield seconds, float(score(step.params(state)))


def plot(task: Task, names: list[str], path: str) -> None:
    from matplotlib.figure import Figure

    link.cap("1gbit")
    figure = Figure(figsize=(6.4, 4), layout="constrained")
    axes = figure.subplots()
    for name in names:
        curve = list(timed_curve(task, name))
        axes.plot(*zip(*curve, strict=True), marker=".", label=name)
        print(f"{name:<10}{curve[-1][0]:6.1f} s{curve[-1][1]:8.3f}", flush=True)
    axes.set(xlabel="seconds of training at 1 Gbit/s", ylabel="held-out loss, nats a byte")
    axes.legend(ncols=2)
    if gr.rank() == 0:
        figure.savefig(path, dpi=100)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=TASKS)
    parser.add_argument("--compressors", nargs="+", choices=BY_NAME, default=list(BY_NAME))
    parser.add_argument("--plot", metavar="FILE")
    options = parser.parse_args()
    chosen = TASKS[options.task](), options.compressors
    if options.plot:
        link.on_two_ranks(functools.partial(plot, *chosen, options.plot))
    else:
        compare(*chosen)
