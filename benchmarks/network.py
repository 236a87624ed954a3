"""The reducer beside `lax.pmean` and PyTorch DDP, on two ranks across a capped link.

python benchmarks/network.py {uncompressed,compression} [--rates ...] [--torch-python PYTHON]
"""

import argparse
import contextlib
import functools
import json
import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

import link

import gradreduce as gr
from gradreduce.cli._measure import (
    describe_setup,
    median_ms,
    plain_mean,
    random_gradients,
    repeated_update,
)
from gradreduce.cli._shapes import PRESETS, Shapes

NAMES = ("fp16", "bf16", "int8", "int4", "int2", "2bit", "1bit", "topk", "powersgd")
COMPRESSORS = {**{name: name for name in NAMES}, "2bit auto": gr.compression.TwoBit("auto")}
# For each section: the shapes, our reducers' options, and PyTorch's hooks with their bucket sizes.
SECTIONS = {
    "uncompressed": (
        PRESETS["resnet50"],
        {"reducer": {}, "reducer, no fusion": {"bucket_bytes": 0}},
        [("all-reduce", 25)],
    ),
    "compression": (
        PRESETS["matrices"],
        {name: {"compression": compressor} for name, compressor in COMPRESSORS.items()},
        # PowerSGD gets one bucket, as its callbacks can deadlock Gloo with several.
        [("all-reduce", 25), ("fp16", 25), ("fp16", 4), ("powersgd", 64)],
    ),
}


@contextlib.contextmanager
def torch_peer(python: str, shapes: Shapes) -> Iterator[Callable[[str, int], None]]:
    """Starts network_torch.py on this rank's core, and yields a function that runs a hook."""
    script = Path(__file__).with_name("network_torch.py")
    with subprocess.Popen(
        [python, script, str(gr.rank()), link.ADDRESSES[0], json.dumps(shapes)],
        env={**os.environ, "GLOO_SOCKET_IFNAME": link.INTERFACE, "TORCH_CPP_LOG_LEVEL": "ERROR"},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    ) as peer:

        def run(hook: str, mebibytes: int) -> None:
            print(hook, mebibytes, file=peer.stdin, flush=True)
            if not peer.stdout.readline():
                raise RuntimeError(f"PyTorch failed under {python}. Pass --torch-python.")

        yield run


def measure(options: argparse.Namespace) -> None:
    shapes, reducers, hooks = SECTIONS[options.section]
    grads = random_gradients(shapes)
    contenders = {"pmean": plain_mean(grads)}
    for name, settings in reducers.items():
        contenders[name] = repeated_update(gr.DistributedGradReducer(**settings), grads)
    with torch_peer(options.torch_python, shapes) as run_hook:
        for hook, size in hooks:
            contenders[f"PyTorch {hook}, {size} MiB"] = functools.partial(run_hook, hook, size)
        print(describe_setup())
        median_ms(contenders, rounds=1)  # warms up while the link is still fast
        for rate in options.rates:
            link.cap(rate)
            times = median_ms(contenders, rounds=3 if rate == "100mbit" else 15, warmup=0)
            print(f"\n{rate:<28}{'ms':>8}{'speed-up':>10}")
            for name, time in times.items():
                print(f"{name:<28}{time:8.1f}{times['pmean'] / time:9.2f}x", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("section", choices=SECTIONS)
    parser.add_argument("--rates", nargs="+", default=[link.UNSHAPED, "1gbit", "100mbit"])
    parser.add_argument("--torch-python", default=sys.executable)
    link.on_two_ranks(functools.partial(measure, parser.parse_args()))
