"""`gradreduce bench`: its options, its recommendation and its output."""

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
from gradreduce.cli._measure import BASELINE, Measurement, describe_setup, measure
from gradreduce.cli._options import integer_from
from gradreduce.cli._shapes import FORMAT, PRESETS, Shapes, read_shapes
from gradreduce.compression import TwoBit
from gradreduce.compression._registry import BY_NAME

# A smaller gain is within the noise, and not worth any loss of accuracy.
WORTHWHILE = 1.2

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
    except UnicodeError:
        raise argparse.ArgumentTypeError(f"{name} is not UTF-8 text. Save it as UTF-8.") from None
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


def recommend(measurements: list[Measurement]) -> tuple[str, str]:
    """A compressor's name or "none", and the reason."""
    by_name = {found.name: found for found in measurements}
    if by_name[BASELINE].bytes_per_step == 0:
        return "none", "one replica sends nothing; use gradreduce run, or several devices"
    exact = max(found.speedup for found in measurements if found.name in (BASELINE, "none"))
    lossy = [found for found in measurements if found.name not in (BASELINE, "none")]
    gains = [found for found in lossy if found.speedup >= WORTHWHILE * exact]
    if not gains:
        return "none", f"no compressor is {WORTHWHILE}x as fast as an exact mean here"
    fastest = max(found.speedup for found in gains)
    close = [found for found in gains if found.speedup * WORTHWHILE >= fastest]
    best = min(close, key=lambda found: found.error)
    saved = best.time_ms * (best.speedup - 1)
    return best.name, (
        f"the most accurate of the fastest. It saves {saved:.3g} ms an exchange; weigh that "
        f"against your whole step, and check the model's quality"
    )


def table(measurements: list[Measurement]) -> str:
    lines = [f"{'':<10}{'time, ms':>10}{'speed-up':>10}{'bytes sent':>15}{'error':>10}"]
    lines += [
        f"{name:<10}{time_ms:>10.2f}{speedup:>9.2f}x{sent:>15,}{error:>10.2g}"
        for name, time_ms, speedup, sent, error in measurements
    ]
    return "\n".join(lines)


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
