"""Whole training steps beside PyTorch DDP, on two ranks across a capped link.

python benchmarks/whole_step.py time [--rates ...] [--torch-python PYTHON]
python benchmarks/whole_step.py train [--learning-rates ...] [--torch-python PYTHON]

Both sides train the same transformer of 3.3 million parameters, from the same weights, on the same
batches, with clipped AdamW. Compilation and scoring are not timed.
"""

import argparse
import contextlib
import functools
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import link
import numpy as np
import optax
from jax.experimental.multihost_utils import process_allgather
from quality_tasks import text

import gradreduce as gr
from gradreduce.cli._measure import describe_setup, median_ms
from gradreduce.compression._registry import BY_NAME

PICTURE = Path(__file__).parents[1] / "docs/images/loss-against-time.png"
TIMED = ("bf16", "int8", "int4", "int2", "1bit")
TRAINED = ("int4", "int2")
WINDOWS = 4  # of 64 tokens, for each rank
ADAMW = {"b2": 0.99, "weight_decay": 0.01}
ALONE, DDP_ALONE = "no exchange", "DDP no exchange"
LOSSLESS = {
    f"DDP {size} MiB{', bucket view' if view else ''}": {
        "exchange": "exact",
        "bucket_cap_mb": size,
        "gradient_as_bucket_view": view,
    }
    for size in (0.25, 1, 2, 4, 25)
    for view in (False, True)
}
FP16 = {
    f"DDP fp16 {size} MiB": {
        "exchange": "fp16",
        "bucket_cap_mb": size,
        "gradient_as_bucket_view": True,
    }
    for size in (1, 4, 25)
}
DDP = {DDP_ALONE: {"exchange": "nothing"}, **LOSSLESS, **FP16}


class Run(NamedTuple):
    step: Callable[[], object]
    params: Callable[[], Any]


class Problem:
    """The model, its first weights and this rank's batches."""

    def __init__(self, steps: int) -> None:
        task, rng = text("adam", steps, width=256, layers=4, context=64), np.random.default_rng(0)
        own = slice(gr.rank() * WINDOWS, (gr.rank() + 1) * WINDOWS)
        self.steps, self.loss, self.score = steps, task.loss, jax.jit(task.score)
        self.first = task.init(rng)
        self.batches = np.stack([task.batch(rng)[own] for _ in range(steps)])

    def schedule(self, peak: float) -> optax.Schedule:
        return optax.warmup_cosine_decay_schedule(0, peak, self.steps // 20, self.steps)

    def start(self, compression: str, peak: float) -> Run:
        """A run of ours, compiled and at its first step."""
        optimizer = optax.chain(
            optax.clip_by_global_norm(1), optax.adamw(self.schedule(peak), **ADAMW)
        )
        if compression == ALONE:
            reducer = gr.DistributedGradReducer(allreduce_filter=lambda *_: False)
        else:
            reducer = gr.DistributedGradReducer(compression=compression)
        train = gr.TrainStep(self.loss, optimizer, reducer)
        jax.block_until_ready(train(train.init(self.first), self.batches[0]))
        state, count = train.init(self.first), 0

        def step() -> object:
            nonlocal state, count
            state, _ = train(state, self.batches[count % self.steps])
            count += 1
            return state

        return Run(step, lambda: train.params(state))


def name_of(path: Any) -> str:
    return jax.tree_util.keystr(path, simple=True, separator="/")


@contextlib.contextmanager
def torch_peer(python: str, problem: Problem) -> Iterator[Callable[[str, float], Run]]:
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

            def start(name: str, peak: float) -> Run:
                rates = np.asarray(problem.schedule(peak)(np.arange(problem.steps))).tolist()
                ask(name, "start", learning_rates=rates, **ADAMW, **DDP[name])
                return Run(functools.partial(ask, name, "step"), functools.partial(params, name))

            yield start


def check_same_training(first: Any, ours: Any, theirs: Any) -> None:
    """The comparison holds only if both sides do the same work."""
    apart, moved = (
        float(optax.tree.norm(optax.tree.sub(ours, other))) for other in (theirs, first)
    )
    print(f"Uncompressed, our weights and DDP's differ by {apart / moved:.1e} of their movement.")
    if not apart < 0.05 * moved:
        sys.exit("The two sides do not train the same model.")


def print_times(rate: str, times: dict[str, float]) -> None:
    added = {name: ms - times[DDP_ALONE if name in DDP else ALONE] for name, ms in times.items()}
    lossless, fp16 = (min(group, key=times.get) for group in (LOSSLESS, FP16))
    print(f"\n{rate:<28}{'ms':>8}{'added':>8}{'added/DDP':>11}{'speed/fp16':>12}")
    for name, ms in times.items():
        ratios = f"{added[name] / added[lossless]:11.2f}{times[fp16] / ms:11.2f}x"
        print(f"{name:<28}{ms:8.1f}{added[name]:8.1f}{ratios}")
    print(f"added/DDP: the time added to its own step, over what {lossless} adds to its own.")
    print(f"speed/fp16: whole steps a second, over {fp16}.", flush=True)


def time_steps(options: argparse.Namespace, problem: Problem, start_ddp: Any) -> None:
    peak = options.learning_rates[0]
    ours = dict.fromkeys([ALONE, "none", *(options.compressors or TIMED)])
    runs = {name: problem.start(name, peak) for name in ours}
    runs |= {name: start_ddp(name, peak) for name in DDP}
    steps = {name: run.step for name, run in runs.items()}
    median_ms(steps, rounds=1, warmup=2)  # warms up while the link is still fast
    check_same_training(problem.first, runs["none"].params(), runs["DDP 2 MiB"].params())
    for rate in options.rates:
        link.cap(rate)
        rounds = -(-options.rounds // 4) if rate == "100mbit" else options.rounds
        print_times(rate, median_ms(steps, rounds, warmup=0))


def timed_curve(problem: Problem, run: Run, points: int) -> np.ndarray:
    """Rows of the seconds spent in steps so far and the held-out loss, at even intervals."""
    seconds, snapshots = [0.0], []
    for part in np.array_split(problem.batches, points):
        gr.barrier()
        start = time.perf_counter()
        for _ in part:
            result = run.step()
        jax.block_until_ready(result)
        seconds.append(seconds[-1] + time.perf_counter() - start)
        snapshots.append(run.params())
    # Scoring takes as long as many steps, so the ranks take a snapshot each in turn.
    scores = np.zeros(points, np.float32)
    for point in range(gr.rank(), points, gr.size()):
        scores[point] = problem.score(snapshots[point])
    seconds, scores = process_allgather((np.float32(seconds[1:]), scores))
    return np.stack([seconds.max(0), scores.sum(0)], axis=1)


def tuned_learning_rate(problem: Problem, peaks: list[float]) -> float:
    if len(peaks) == 1:
        return peaks[0]
    losses = {}
    for peak in peaks:
        losses[peak] = timed_curve(problem, problem.start("none", peak), points=1)[0, 1]
        print(f"uncompressed, learning rate {peak:g}: {losses[peak]:.4f}", flush=True)
    return min(losses, key=losses.get)


def train(options: argparse.Namespace, problem: Problem, start_ddp: Any) -> None:
    peak = tuned_learning_rate(problem, options.learning_rates)
    link.cap("1gbit")
    tried = {name: start_ddp(name, peak).step for name in LOSSLESS}
    times = median_ms(tried, -(-options.rounds // 3), warmup=2)
    best = min(times, key=times.get)
    print(f"\n{f'learning rate {peak:g}':<28}{'seconds':>8}{'loss':>8}{'over none':>11}")
    curves = {}
    for name in dict.fromkeys(["none", *(options.compressors or TRAINED), best]):
        run = (start_ddp if name in DDP else problem.start)(name, peak)
        curves[name] = timed_curve(problem, run, options.points)
        seconds, loss = curves[name][-1]
        print(f"{name:<28}{seconds:8.1f}{loss:8.4f}{loss / curves['none'][-1, 1] - 1:+11.2%}")
    if gr.rank() == 0:
        draw(curves, problem.steps, options.plot)


def draw(curves: dict[str, np.ndarray], steps: int, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for name, curve in curves.items():
        if name in DDP:
            label, style = "PyTorch DDP, uncompressed", {"color": "black", "linestyle": "--"}
        else:
            label, style = f"gradreduce, {'uncompressed' if name == 'none' else name}", {}
        label += f": {curve[-1, 1]:.3f} in {curve[-1, 0]:.0f} s"
        axes.plot(*curve.T, marker=".", label=label, **style)
    axes.set(
        title=f"{steps} steps of a 3.3M transformer under AdamW, two CPU ranks at 1 Gbit/s",
        xlabel="seconds of training",
        ylabel="held-out loss, nats a byte",
        xlim=(0, None),
    )
    axes.title.set_fontsize(11)
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(path, dpi=100)


def main(options: argparse.Namespace) -> None:
    print(describe_setup())
    problem = Problem(options.steps)
    with torch_peer(options.torch_python, problem) as start_ddp:
        {"time": time_steps, "train": train}[options.mode](options, problem, start_ddp)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("mode", choices=["time", "train"])
    parser.add_argument("--compressors", nargs="+", choices=BY_NAME, help="beside 'none'")
    parser.add_argument("--rates", nargs="+", default=[link.UNSHAPED, "1gbit", "100mbit"])
    parser.add_argument("--rounds", type=int, default=15, help="a quarter as many at 100mbit")
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument(
        "--learning-rates",
        nargs="+",
        type=float,
        default=[1e-3, 2e-3, 4e-3],
        help="all runs use the one that is best uncompressed",
    )
    parser.add_argument("--points", type=int, default=8, help="of each curve")
    parser.add_argument("--plot", type=Path, default=PICTURE, metavar="FILE")
    parser.add_argument("--torch-python", default=sys.executable)
    link.on_two_ranks(functools.partial(main, parser.parse_args()))
