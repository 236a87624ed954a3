"""Held-out quality with each compressor, over three seeds and four replicas.

python benchmarks/quality.py {digits-momentum,digits-adam,text} [--compressors ...]
python benchmarks/quality.py text --plot FILE     loss against wall-clock time at 1 Gbit/s
"""

import argparse
import functools
import time
from collections.abc import Iterator
from typing import Any

import jax
import link
import numpy as np
from quality_tasks import Task, digits, text

import gradreduce as gr
from gradreduce._bench._timing import describe_setup
from gradreduce.compression._registry import BY_NAME

REPLICAS, SEEDS = 4, 3
TASKS = {
    "digits-momentum": functools.partial(digits, "momentum"),
    "digits-adam": functools.partial(digits, "adam"),
    "text": text,
}


def step_for(task: Task, name: str) -> gr.TrainStep:
    compression = gr.compression.TwoBit("auto") if name == "2bit" else name
    reducer = gr.DistributedGradReducer(compression=compression)
    return gr.TrainStep(task.loss, task.optimizer, reducer)


def train(task: Task, step: gr.TrainStep, seed: int, stops: int) -> Iterator[tuple[float, Any]]:
    """Yields the seconds spent in steps so far, and the parameters, at even intervals."""
    rng, seconds = np.random.default_rng(seed), 0.0
    params = task.init(rng)

    def own_batch() -> Any:
        return jax.tree.map(lambda x: np.split(x, gr.size())[gr.rank()], task.batch(rng))

    jax.block_until_ready(step(step.init(params), own_batch()))  # compiles
    state = step.init(params)
    for _ in range(stops):
        gr.barrier()
        start = time.perf_counter()
        for _ in range(task.steps // stops):
            state, _ = step(state, own_batch())
        jax.block_until_ready(state)
        seconds += time.perf_counter() - start
        yield seconds, step.params(state)


def compare(task: Task, names: list[str]) -> None:
    jax.config.update("jax_num_cpu_devices", REPLICAS)
    print(describe_setup())
    score, first = jax.jit(task.score), None
    for name in names:
        step = step_for(task, name)
        scores = [float(score(next(train(task, step, seed, 1))[1])) for seed in range(SEEDS)]
        mean = np.mean(scores)
        first = first or mean
        each = " ".join(f"{value:.3f}" for value in scores)
        print(f"{name:<10}{mean:8.3f}{mean - first:+8.3f}{mean / first - 1:+8.1%}  ({each})")


def plot(task: Task, names: list[str], path: str) -> None:
    from matplotlib.figure import Figure

    link.cap("1gbit")
    figure, score = Figure(figsize=(6.4, 4), layout="constrained"), jax.jit(task.score)
    axes = figure.subplots()
    for name in names:
        curve = [(at, float(score(p))) for at, p in train(task, step_for(task, name), 0, stops=10)]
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
