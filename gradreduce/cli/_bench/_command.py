"""The options and the output of `gradreduce bench`."""

import argparse
import contextlib
import json
import math
import os
import sys
from collections.abc import Iterator
from pathlib import Path

import jax

from gradreduce import cluster
from gradreduce.cli._bench._measure import measure
from gradreduce.cli._bench._presets import PRESETS, Shapes
from gradreduce.cli._bench._report import recommend, table
from gradreduce.cli._bench._shapes_file import FORMAT, read_shapes
from gradreduce.cli._bench._timing import describe_setup
from gradreduce.cli._options import integer_from
from gradreduce.compression import TwoBit
from gradreduce.compression._registry import BY_NAME

_DESCRIPTION = """\
Time each compressor beside a plain pmean, on this job's devices and link, and recommend one or
none. To measure a link between processes: gradreduce run -np 2 gradreduce bench"""

_NOTE = """\
Bytes are one replica's. Error is that of one step on Gaussian noise, relative to the exact
mean; real gradients compress better, and error feedback sends the rest later."""


def define_bench(parser: argparse.ArgumentParser) -> None:
    parser.description = _DESCRIPTION
    parser.set_defaults(handler=_bench)
    source = parser.add_mutually_exclusive_group()
    source.add_argument(
        "--preset",
        choices=PRESETS,
        help="a model's gradient shapes (default: matrices, which is eight of 1024x1024)",
    )
    source.add_argument("--shapes", type=_shapes, metavar="FILE", help=f"your own: {FORMAT}")
    parser.add_argument(
        "--compressors",
        nargs="+",
        choices=BY_NAME,
        default=list(BY_NAME),
        metavar="NAME",
        help=f"which to try (default: {' '.join(BY_NAME)}); 2bit has threshold='auto'",
    )
    parser.add_argument(
        "--rounds", type=integer_from(1), default=7, metavar="N", help="timed calls (default: 7)"
    )
    parser.add_argument("--json", action="store_true", help="print one line of JSON")


def _shapes(name: str) -> Shapes:
    try:
        return read_shapes(Path(name))
    except OSError as error:
        raise argparse.ArgumentTypeError(f"cannot read {name}: {error.strerror}") from None
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"{name}: {error}. Give {FORMAT}") from None


def _bench(options: argparse.Namespace) -> int:
    shapes = options.shapes or PRESETS[options.preset or "matrices"]
    compressors = {name: TwoBit("auto") if name == "2bit" else name for name in options.compressors}
    with _stdout_to_stderr():
        cluster.init()
        if cluster.size() > 1:
            _check_same_work(repr((shapes, list(compressors), options.rounds)))
        results = measure(shapes, compressors, options.rounds)
    if cluster.rank() != 0:
        return 0
    name, reason = recommend(results)
    elements = sum(map(math.prod, shapes))
    if options.json:
        report = {
            "setup": describe_setup(),
            "replicas": jax.device_count(),
            "leaves": len(shapes),
            "elements": elements,
            "results": [result._asdict() for result in results],
            "recommendation": name,
            "reason": reason,
        }
        print(json.dumps(report))
    else:
        advice = "gr.compression.TwoBit('auto')" if name == "2bit" else name
        print(f"{describe_setup()}; {len(shapes):,} leaves, {elements:,} float32 values")
        print(table(results), _NOTE, f"Recommended: {advice} ({reason}).", sep="\n\n")
    return 0


def _check_same_work(work: str) -> None:
    for rank, theirs in enumerate(cluster.allgather_text(work, "gradreduce bench")):
        if theirs != work:
            sys.exit(f"Rank {rank} has other shapes or options. Give all ranks the same.")


@contextlib.contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    """Gloo writes notes to the standard output, where they would spoil the JSON."""
    original = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        os.dup2(original, 1)
        os.close(original)
