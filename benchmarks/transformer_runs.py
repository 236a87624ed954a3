"""Runs of the same transformer in gradreduce and in PyTorch, for whole_step.py and slow_link.py.

It has 3.3 million parameters. Both sides start from the same weights, and train on the same batches
with clipped AdamW. Compilation and scoring are not timed.
"""

import contextlib
import functools
import json
import os
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import link
import numpy as np
import optax
from jax.experimental.multihost_utils import process_allgather
from quality_tasks import text

import gradreduce as gr

WINDOWS = 4  # of 64 tokens, for each rank
ADAMW = {"b2": 0.99, "weight_decay": 0.01}
ALONE = "no exchange"
TURN = 16  # the steps that a run takes before another has its turn, unless its rounds are longer


class Training(NamedTuple):
    steps: int
    rate: float  # at the peak of its schedule
    b1: float = 0.9

    def schedule(self) -> optax.Schedule:
        return optax.warmup_cosine_decay_schedule(0, self.rate, self.steps // 20, self.steps)

    def optimizer(self) -> optax.GradientTransformation:
        adamw = optax.adamw(self.schedule(), self.b1, **ADAMW)
        return optax.chain(optax.clip_by_global_norm(1), adamw)


class Run(NamedTuple):
    step: Callable[[], object]
    params: Callable[[], Any]
    steps: int
    every: int  # the steps from one exchange to the next


class Problem:
    """The model, its first weights and this rank's batches."""

    def __init__(self, steps: int, seed: int = 0) -> None:
        task = text("adam", steps, width=256, layers=4, context=64)
        rng = np.random.default_rng(seed)
        own = slice(gr.rank() * WINDOWS, (gr.rank() + 1) * WINDOWS)
        self.steps, self.loss, self.score = steps, task.loss, jax.jit(task.score)
        self.first = task.init(rng)
        self.batches = np.stack([task.batch(rng)[own] for _ in range(steps)])

    def start(self, compression: str, training: Training, every: int | None = None) -> Run:
        """A run of ours, compiled and at its first step. With `every`, it takes local steps."""
        optimizer = training.optimizer()
        if compression == ALONE:
            reducer = gr.DistributedGradReducer(allreduce_filter=lambda *_: False)
        else:
            reducer = gr.DistributedGradReducer(compression=compression)
        train = gr.TrainStep(
            self.loss, gr.LocalSteps(optimizer, every) if every else optimizer, reducer
        )
        step, state = self._stepper(train, lambda: train.init(self.first))
        return Run(step, lambda: train.params(state()), training.steps, every or 1)

    def start_apart(self, training: Training) -> Run:
        """A run in plain JAX and optax, in which the ranks never wait for each other."""
        optimizer = training.optimizer()

        @functools.partial(jax.jit, donate_argnums=0)
        def train(state: Any, batch: Any) -> Any:
            params, opt_state = state
            loss, grads = jax.value_and_grad(self.loss)(params, batch)
            updates, opt_state = optimizer.update(grads, opt_state, params)
            return (optax.apply_updates(params, updates), opt_state), loss

        def init() -> Any:
            return jax.tree.map(jnp.array, (self.first, optimizer.init(self.first)))

        step, state = self._stepper(train, init)
        return Run(step, lambda: jax.tree.map(jnp.copy, state()[0]), training.steps, 1)

    def _stepper(self, train: Callable[..., Any], init: Callable[[], Any]) -> Any:
        """Compiles `train`. One function that it returns takes a step, and one gives the state."""
        jax.block_until_ready(train(init(), self.batches[0]))
        state, count = init(), 0

        def step() -> object:
            nonlocal state, count
            state, _ = train(state, self.batches[count % self.steps])
            count += 1
            return state

        return step, lambda: state


def name_of(path: Any) -> str:
    return jax.tree_util.keystr(path, simple=True, separator="/")


@contextlib.contextmanager
def torch_peer(python: str, problem: Problem) -> Iterator[Callable[..., Run]]:
    """Starts whole_step_torch.py on this rank's core, and yields a function that starts a run."""
    script = Path(__file__).with_name("whole_step_torch.py")
    with tempfile.TemporaryDirectory() as folder:
        named = jax.tree.leaves_with_path(problem.first)
        np.savez(Path(folder, "weights.npz"), **{name_of(path): x for path, x in named})
        np.save(Path(folder, "batches.npy"), problem.batches)
        settings = {"GLOO_SOCKET_IFNAME": link.INTERFACE, "TORCH_CPP_LOG_LEVEL": "ERROR"}
        with subprocess.Popen(
            [python, script, str(gr.rank()), link.ADDRESSES[0], folder],
            env={**os.environ, **settings},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        ) as peer:

            def ask(name: str, action: str, **options: object) -> None:
                print(json.dumps([name, action, options]), file=peer.stdin, flush=True)
                if not peer.stdout.readline():
                    raise RuntimeError(f"PyTorch failed under {python}. Pass --torch-python.")

            def params(name: str) -> Any:
                ask(name, "save")
                with np.load(Path(folder, "trained.npz")) as stored:
                    return jax.tree.map_with_path(lambda at, _: stored[name_of(at)], problem.first)

            def start(name: str, training: Training, **options: object) -> Run:
                rates = np.asarray(training.schedule()(np.arange(training.steps))).tolist()
                ask(name, "start", learning_rates=rates, b1=training.b1, **ADAMW, **options)
                step = functools.partial(ask, name, "step")
                return Run(step, lambda: params(name), training.steps, options.get("every", 1))

            yield start


def seconds_for(run: Run, steps: int) -> float:
    gr.barrier()
    start = time.perf_counter()
    for _ in range(steps):
        result = run.step()
    jax.block_until_ready(result)
    return time.perf_counter() - start


def timed_curves(problem: Problem, runs: list[Run], points: int = 1) -> list[np.ndarray]:
    """For each run, rows of the seconds spent in steps and the held-out loss, at rounds' ends.

    The runs take turns, at the pace that makes them all end together, so that a change in the
    host's speed affects them alike.
    """
    turns = []
    for index, run in enumerate(runs):
        length = run.every * -(-TURN // run.every)
        starts = np.arange(0, run.steps, length)
        for part in np.array_split(starts, min(points, len(starts))):
            for first in part:
                steps = min(length, run.steps - first)
                turns.append(((first + steps / 2) / run.steps, index, steps, first == part[-1]))
    seconds, snapshots = np.zeros(len(runs)), [[] for _ in runs]
    for _, index, steps, is_point in sorted(turns):
        seconds[index] += seconds_for(runs[index], steps)
        if is_point:
            snapshots[index].append((seconds[index], runs[index].params()))
    return [_scored(problem, *zip(*each, strict=True)) for each in snapshots]


def _scored(problem: Problem, seconds: Sequence[float], snapshots: Sequence[Any]) -> np.ndarray:
    # Scoring takes as long as many steps, so the ranks take a snapshot each in turn.
    scores = np.zeros(len(snapshots), np.float32)
    for point in range(gr.rank(), len(snapshots), gr.size()):
        scores[point] = problem.score(snapshots[point])
    by_rank, scores = process_allgather((np.float32(seconds), scores))
    return np.stack([by_rank.max(0), scores.sum(0)], axis=1)


def draw(curves: dict[str, np.ndarray], rate: str, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for name, curve in curves.items():
        label = f"{name}: {curve[-1, 1]:.2f} in {curve[-1, 0]:.0f} s"
        axes.plot(*curve.T, ".--" if name.startswith("PyTorch") else ".-", label=label)
    speed = rate.replace("mbit", " Mbit/s").replace("gbit", " Gbit/s")
    axes.set(
        title=f"A 3.3M transformer under AdamW, two CPU ranks at {speed}",
        xlabel="seconds of training",
        ylabel="held-out loss, nats a byte",
        xlim=(0, None),
    )
    axes.title.set_fontsize(11)
    axes.grid(alpha=0.3)
    axes.legend(fontsize=9)
    figure.savefig(path, dpi=100)
