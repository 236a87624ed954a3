"""The time to reach a loss across a slow link, with local steps and with PyTorch's three remedies.

python benchmarks/slow_link.py race [--plot FILE] [--torch-python PYTHON]
python benchmarks/slow_link.py tune METHOD --options ... --steps ... --learning-rates ... --b1 ...

`tune` gives the final loss of each combination. A loss does not depend on the link, so it leaves
the link unshaped. `race` runs the settings below, and says if one does not come within 1% of the
best synchronous run. docs/benchmarks.md lists the others that were tried.
"""

import argparse
import functools
import itertools
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import link
from transformer_runs import Problem, Run, Training, draw, seconds_for, timed_curves, torch_peer

import gradreduce as gr
from gradreduce.cli._measure import describe_setup

# How each method is shown. Its one option is a round's length, a rank or a bucket's size.
METHODS = {
    "synchronous": "gradreduce, synchronous",
    "local": "gradreduce, {} local steps",
    "fp16": "PyTorch fp16 hook",
    "powersgd": "PyTorch PowerSGD hook, rank {}",
    "averaging": "PyTorch averaging every {} steps",
}


class Setting(NamedTuple):
    method: str
    option: int
    training: Training
    compression: str = "none"

    def __str__(self) -> str:
        compression = "" if self.compression == "none" else f", {self.compression}"
        return METHODS[self.method].format(self.option) + compression


TUNED = Training(304, 1.3e-3, 0.5)
BEST_SYNCHRONOUS = Setting("synchronous", 1, TUNED)
FP16 = Setting("fp16", 1, TUNED)
RACES = {
    "100mbit": [
        Setting("local", 8, TUNED._replace(steps=288), "int2"),
        Setting("synchronous", 1, TUNED._replace(steps=312), "int2"),
        Setting("averaging", 112, Training(448, 1e-3, 0.8)),
        Setting("powersgd", 16, TUNED._replace(steps=336)),
        FP16,
    ],
    "10mbit": [
        Setting("local", 16, Training(336, 1e-3, 0.7), "1bit"),
        Setting("local", 16, TUNED._replace(steps=352), "1bit"),
        Setting("averaging", 544, Training(544, 1e-3, 0.8)),
        Setting("powersgd", 4, TUNED._replace(steps=432)),
    ],
}
# These would take half an hour, so their times are scaled up from a few steps.
SCALED_UP = {"10mbit": [FP16]}
BURST = "16kb"  # The usual one would pass over half of a compressed round for free.

Start = Callable[[Setting], Run]


def started(problem: Problem, start_torch: Callable[..., Run], setting: Setting) -> Run:
    method, option, training, compression = setting
    if method in ("synchronous", "local"):
        return problem.start(compression, training, option if method == "local" else None)
    keyword = {"fp16": "bucket_cap_mb", "powersgd": "rank", "averaging": "every"}[method]
    # On Gloo the PowerSGD hook deadlocks unless the model fits into one bucket.
    ddp = {"gradient_as_bucket_view": True, "bucket_cap_mb": 100, keyword: option}
    return start_torch(str(setting), training, exchange=method, **ddp)


def final_loss(problem: Problem, run: Run) -> float:
    return timed_curves(problem, [run])[0][-1, 1]


def tune(options: argparse.Namespace, problem: Problem, start: Start) -> None:
    grid = options.options, options.steps, options.learning_rates, options.b1
    for option, *training in itertools.product(*grid):
        setting = Setting(options.method, option, Training(*training), options.compression)
        loss = final_loss(problem, start(setting))
        print(f"{setting}, {setting.training}: {loss:.4f}", flush=True)


def race(options: argparse.Namespace, problem: Problem, start: Start) -> None:
    best = final_loss(problem, start(BEST_SYNCHRONOUS))
    print(f"The loss to reach is {1.01 * best:.4f}, 1% over {best:.4f}.", flush=True)
    losses: dict[Setting, float] = {}
    for rate, settings in RACES.items():
        is_drawn = options.plot and not losses
        runs = [problem.start_apart(TUNED), *map(start, settings)]
        link.cap(rate, BURST)
        apart, *curves = timed_curves(problem, runs, options.points if is_drawn else 1)
        seconds = {x: curve[-1, 0] for x, curve in zip(settings, curves, strict=True)}
        losses |= {x: curve[-1, 1] for x, curve in zip(settings, curves, strict=True)}
        for setting in SCALED_UP.get(rate, []):
            link.cap(link.UNSHAPED)
            run = start(setting)
            seconds_for(run, 2)  # DDP lays out its buckets again after its first step.
            link.cap(rate, BURST)
            seconds[setting] = seconds_for(run, 4) / 4 * run.steps
        link.cap(link.UNSHAPED)

        print(f"\n{rate:<40}{'steps':>6}{'seconds':>9}{'ratio':>7}{'loss':>8}")
        print(f"{'the synchronous run with no exchange':<40}{TUNED.steps:6}{apart[-1, 0]:9.1f}")
        for setting, time in seconds.items():
            figures = f"{setting.training.steps:6}{time:9.1f}{time / apart[-1, 0]:7.2f}"
            note = "" if losses[setting] <= 1.01 * best else "  NOT REACHED"
            print(f"{setting!s:<40}{figures}{losses[setting]:8.4f}{note}", flush=True)
        if is_drawn and gr.rank() == 0:
            draw(dict(zip(map(str, settings), curves, strict=True)), rate, options.plot)


def main(options: argparse.Namespace) -> None:
    print(describe_setup())
    raced = [x.training.steps for settings in RACES.values() for x in settings]
    problem = Problem(max(options.steps if options.mode is tune else raced), options.seed)
    with torch_peer(options.torch_python, problem) as start_torch:
        options.mode(options, problem, functools.partial(started, problem, start_torch))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    modes = parser.add_subparsers(required=True)
    racing, tuning = modes.add_parser("race"), modes.add_parser("tune")
    for each, mode in ((racing, race), (tuning, tune)):
        each.set_defaults(mode=mode)
        each.add_argument("--torch-python", default=sys.executable)
        each.add_argument("--seed", type=int, default=0, help="of the weights and the batches")
    racing.add_argument("--points", type=int, default=8, help="of each curve")
    racing.add_argument("--plot", type=Path, metavar="FILE", help="draw the first link's curves")
    tuning.add_argument("method", choices=METHODS)
    tuning.add_argument("--options", nargs="+", type=int, default=[1])
    tuning.add_argument("--steps", nargs="+", type=int, default=[304], help="whole rounds only")
    tuning.add_argument("--learning-rates", nargs="+", type=float, default=[1e-3])
    tuning.add_argument("--b1", nargs="+", type=float, default=[0.7])
    tuning.add_argument("--compression", default="none", help="for our two methods")
    link.on_two_ranks(functools.partial(main, parser.parse_args()))
