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
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import jax
import link
import numpy as np
from transformer_runs import ALONE, Problem, Run, Training, draw, timed_curve, torch_peer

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

    @property
    def every(self) -> int:
        return self.option if self.method in ("local", "averaging") else 1

    @property
    def is_ours(self) -> bool:
        return self.method in ("synchronous", "local")

    def __str__(self) -> str:
        compression = "" if self.compression == "none" else f", {self.compression}"
        return METHODS[self.method].format(self.option) + compression


TUNED = Training(304, 1.3e-3, 0.5)
BEST_SYNCHRONOUS = Setting("synchronous", 1, TUNED)
FP16 = Setting("fp16", 1, TUNED)
POWER_SGD = Setting("powersgd", 4, TUNED._replace(steps=416))
RACES = {
    "100mbit": [
        Setting("local", 8, TUNED, "int2"),
        Setting("synchronous", 1, TUNED, "int2"),
        Setting("averaging", 64, Training(448, 1e-3, 0.5)),
        POWER_SGD,
        FP16,
    ],
    "10mbit": [
        Setting("local", 8, TUNED, "1bit"),
        Setting("averaging", 128, Training(512, 1e-3, 0.5)),
        POWER_SGD,
        FP16,
    ],
}

Start = Callable[[Setting], Run]


def started(problem: Problem, start_torch: Callable[..., Run], setting: Setting) -> Run:
    method, option, training, compression = setting
    if setting.is_ours:
        return problem.start(compression, training, option if method == "local" else None)
    keyword = {"fp16": "bucket_cap_mb", "powersgd": "rank", "averaging": "every"}[method]
    # On Gloo the PowerSGD hook deadlocks unless the model fits into one bucket.
    ddp = {"gradient_as_bucket_view": True, "bucket_cap_mb": 100, keyword: option}
    return start_torch("run", training, exchange=method, **ddp)


def trained(problem: Problem, start: Start, setting: Setting, points: int = 1) -> np.ndarray:
    return timed_curve(problem, start(setting), setting.training.steps, points, setting.every)


def tune(options: argparse.Namespace, problem: Problem, start: Start) -> None:
    grid = options.options, options.steps, options.learning_rates, options.b1
    for option, *training in itertools.product(*grid):
        setting = Setting(options.method, option, Training(*training), options.compression)
        print(
            f"{setting}, {setting.training}: {trained(problem, start, setting)[-1, 1]:.4f}",
            flush=True,
        )


def race(options: argparse.Namespace, problem: Problem, start: Start) -> None:
    best = trained(problem, start, BEST_SYNCHRONOUS)[-1, 1]
    print(f"The loss to reach is {1.01 * best:.4f}, 1% over {best:.4f}.", flush=True)
    losses: dict[Setting, float] = {}
    for rate, settings in RACES.items():
        is_first = not losses
        steps = BEST_SYNCHRONOUS.training.steps
        alone = seconds_for(problem.start(ALONE, BEST_SYNCHRONOUS.training), steps)
        print(f"\n{rate:<40}{'steps':>6}{'seconds':>9}{'ratio':>7}{'loss':>8}")
        print(f"{'the synchronous run with no exchange':<40}{steps:6}{alone:9.1f}", flush=True)
        curves = {}
        for setting in settings:
            steps, note = setting.training.steps, ""
            if is_first or setting.is_ours:
                link.cap(rate)
                curves[str(setting)] = trained(
                    problem, start, setting, options.points if is_first else 1
                )
                seconds, losses[setting] = curves[str(setting)][-1]
            else:  # The fp16 hook alone would take half an hour.
                link.cap(link.UNSHAPED)
                if setting not in losses:
                    losses[setting] = trained(problem, start, setting)[-1, 1]
                run, timed = start(setting), max(setting.every, 4)
                seconds_for(run, timed)  # PowerSGD's first steps are uncompressed.
                link.cap(rate)
                seconds, note = seconds_for(run, timed) * steps / timed, f"  from {timed} steps"
            note += "" if losses[setting] <= 1.01 * best else "  NOT REACHED"
            figures = f"{steps:6}{seconds:9.1f}{seconds / alone:7.2f}{losses[setting]:8.4f}"
            print(f"{setting!s:<40}{figures}{note}", flush=True)
        link.cap(link.UNSHAPED)
        if is_first and options.plot and gr.rank() == 0:
            draw(curves, rate, options.plot)


def seconds_for(run: Run, steps: int) -> float:
    gr.barrier()
    start = time.perf_counter()
    for _ in range(steps):
        result = run.step()
    jax.block_until_ready(result)
    gr.barrier()
    return time.perf_counter() - start


def main(options: argparse.Namespace) -> None:
    print(describe_setup())
    raced = [x.training.steps for settings in RACES.values() for x in settings]
    problem = Problem(max(options.steps if options.mode is tune else raced))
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
    racing.add_argument("--points", type=int, default=8, help="of each curve")
    racing.add_argument("--plot", type=Path, metavar="FILE", help="draw the first link's curves")
    tuning.add_argument("method", choices=METHODS)
    tuning.add_argument("--options", nargs="+", type=int, default=[1])
    tuning.add_argument("--steps", nargs="+", type=int, default=[304], help="whole rounds only")
    tuning.add_argument("--learning-rates", nargs="+", type=float, default=[1e-3])
    tuning.add_argument("--b1", nargs="+", type=float, default=[0.7])
    tuning.add_argument("--compression", default="none", help="for our two methods")
    link.on_two_ranks(functools.partial(main, parser.parse_args()))
