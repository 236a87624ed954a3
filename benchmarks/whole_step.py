"""Whole training steps beside PyTorch DDP, on two ranks across a capped link.

python benchmarks/whole_step.py time [--rates ...] [--torch-python PYTHON]
python benchmarks/whole_step.py train [--learning-rates ...] [--torch-python PYTHON]
"""

import argparse
import functools
import sys
from pathlib import Path
from typing import Any

import link
import optax
from transformer_runs import ALONE, Problem, Training, draw, timed_curves, torch_peer

import gradreduce as gr
from gradreduce.cli._measure import describe_setup, median_ms
from gradreduce.compression._registry import BY_NAME

TIMED = ("bf16", "int8", "int4", "int2", "1bit")
TRAINED = ("int4", "int2")
DDP_ALONE = "DDP no exchange"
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
    training = Training(problem.steps, options.learning_rates[0])
    ours = dict.fromkeys([ALONE, "none", *(options.compressors or TIMED)])
    runs = {name: problem.start(name, training) for name in ours}
    runs |= {name: start_ddp(name, training, **DDP[name]) for name in DDP}
    steps = {name: run.step for name, run in runs.items()}
    median_ms(steps, rounds=1, warmup=2)  # warms up while the link is still fast
    check_same_training(problem.first, runs["none"].params(), runs["DDP 2 MiB"].params())
    for rate in options.rates:
        link.cap(rate)
        rounds = -(-options.rounds // 4) if rate == "100mbit" else options.rounds
        print_times(rate, median_ms(steps, rounds, warmup=0))


def tuned_learning_rate(problem: Problem, peaks: list[float]) -> float:
    if len(peaks) == 1:
        return peaks[0]
    losses = {}
    for peak in peaks:
        run = problem.start("none", Training(problem.steps, peak))
        losses[peak] = timed_curves(problem, [run])[0][0, 1]
        print(f"uncompressed, learning rate {peak:g}: {losses[peak]:.4f}", flush=True)
    return min(losses, key=losses.get)


def train(options: argparse.Namespace, problem: Problem, start_ddp: Any) -> None:
    peak = tuned_learning_rate(problem, options.learning_rates)
    training = Training(problem.steps, peak)
    link.cap("1gbit")
    tried = {name: start_ddp(name, training, **DDP[name]).step for name in LOSSLESS}
    times = median_ms(tried, -(-options.rounds // 3), warmup=2)
    best = min(times, key=times.get)
    print(f"\n{f'learning rate {peak:g}':<28}{'seconds':>8}{'loss':>8}{'over none':>11}")
    curves = {}
    for name in dict.fromkeys(["none", *(options.compressors or TRAINED), best]):
        run = (start_ddp if name in DDP else problem.start)(name, training, **DDP.get(name, {}))
        [curves[name]] = timed_curves(problem, [run], options.points)
        seconds, loss = curves[name][-1]
        print(f"{name:<28}{seconds:8.1f}{loss:8.4f}{loss / curves['none'][-1, 1] - 1:+11.2%}")
    if options.plot and gr.rank() == 0:
        named = {f"PyTorch {x}" if x in DDP else f"gradreduce, {x}": curves[x] for x in curves}
        draw(named, "1gbit", options.plot)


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
    parser.add_argument("--plot", type=Path, metavar="FILE", help="draw the curves")
    parser.add_argument("--torch-python", default=sys.executable)
    link.on_two_ranks(functools.partial(main, parser.parse_args()))
