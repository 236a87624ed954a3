"""SSIM and MS-SSIM beside dm_pix, pytorch-msssim and scikit-image, in one run.

python benchmarks/ssim.py [batch] [multiscale] [4k] [scaling] [--memory] [--torch-python PYTHON]
"""

import argparse
import contextlib
import functools
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import dm_pix
import jax
import numpy as np
from numpy.typing import NDArray
from skimage.metrics import structural_similarity
from ssim_memory import peak_mib, return_freed_memory

from gradreduce import image_losses
from gradreduce.cli._measure import describe_setup, median_ms

Images = NDArray[np.float32]  # Two NCHW batches, stacked.
BATCH, ULTRA_HD = (8, 3, 256, 256), (1, 3, 2160, 3840)
SECTIONS = ("batch", "multiscale", "4k", "scaling")


class Contender(NamedTuple):
    run: Callable[[], Any]  # Its result starts with the mean score.
    memory: Callable[[], float]


def make_images(shape: tuple[int, ...]) -> Images:
    rng = np.random.default_rng(0)
    x = rng.random(shape, np.float32)
    return np.stack([x, np.clip(x + 0.1 * rng.standard_normal(shape, np.float32), 0, 1)])


def in_this_process(run: Callable[[], Any]) -> Contender:
    return Contender(run, lambda: peak_mib(lambda: jax.block_until_ready(run())))


def in_jax(
    metric: Callable[..., jax.Array], images: Images, gradient: bool, jit: bool = True
) -> Contender:
    def mean(x: jax.Array, y: jax.Array) -> jax.Array:
        return metric(x, y).mean()

    step = jax.value_and_grad(mean) if gradient else mean
    x, y = (jax.device_put(np.ascontiguousarray(batch)) for batch in images)
    return in_this_process(functools.partial(jax.jit(step) if jit else step, x, y))


def in_scikit_image(images: Images) -> Contender:
    options = {"gaussian_weights": True, "use_sample_covariance": False, "data_range": 1.0}
    score = functools.partial(structural_similarity, channel_axis=0, **options)
    return in_this_process(lambda: np.mean(list(map(score, *images))))


@contextlib.contextmanager
def torch_peer(python: str, images: Images) -> Iterator[Callable[..., float]]:
    """Starts ssim_torch.py, and yields a function that sends it a request."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "images.npy")
        np.save(path, images)
        command = [python, Path(__file__).with_name("ssim_torch.py"), path]
        with subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        ) as peer:

            def ask(*words: object) -> float:
                assert peer.stdin is not None and peer.stdout is not None
                print(*words, file=peer.stdin, flush=True)
                if reply := peer.stdout.readline():
                    return float(reply)
                sys.exit("The peer stopped. Pass --torch-python a Python with pytorch-msssim.")

            yield ask


def compare(metric: str, shape: tuple[int, ...], rounds: int, args: argparse.Namespace) -> None:
    images = make_images(shape)
    channels_last = np.moveaxis(images, 2, -1)
    ours = getattr(image_losses, metric)
    with torch_peer(args.torch_python, images) as ask:
        for gradient in (False, True):
            contenders = {
                "gradreduce": in_jax(ours, images, gradient),
                "gradreduce, channels-last": in_jax(ours, channels_last, gradient),
                "gradreduce, eager": in_jax(ours, images, gradient, jit=False),
            }
            for layout in ("channels-last", "contiguous"):
                contenders[f"pytorch-msssim, {layout}"] = Contender(
                    functools.partial(ask, "score", metric, layout, gradient),
                    functools.partial(ask, "memory", metric, layout, gradient),
                )
            if metric == "ssim":
                contenders["dm_pix"] = in_jax(dm_pix.ssim, channels_last, gradient)
                if not gradient:
                    contenders["scikit-image"] = in_scikit_image(images)
            if args.best_peer:
                for name in ("pytorch-msssim, contiguous", "dm_pix", "scikit-image"):
                    contenders.pop(name, None)
            work = "value and gradient" if gradient else "forward"
            report(
                f"{metric}, {'x'.join(map(str, shape))}, {work}", contenders, rounds, args.memory
            )


def measure(contenders: dict[str, Contender], rounds: int, memory: bool) -> dict[str, float]:
    """Milliseconds or peak MiB. Each contender has run once already."""
    if memory:
        return {name: contender.memory() for name, contender in contenders.items()}
    return median_ms({name: c.run for name, c in contenders.items()}, rounds, min(2, rounds // 4))


def report(title: str, contenders: dict[str, Contender], rounds: int, memory: bool) -> None:
    scores = {name: float(jax.tree.leaves(c.run())[0]) for name, c in contenders.items()}
    costs = measure(contenders, rounds, memory)
    print(f"\n{title:48}{'MiB' if memory else 'ms':>9}{'ratio':>8}{'score':>10}")
    for name, cost in costs.items():
        print(f"  {name:46}{cost:9.1f}{cost / costs['gradreduce']:8.1f}{scores[name]:10.6f}")


def scaling(rounds: int, memory: bool) -> None:
    contenders = {
        str(side): in_jax(image_losses.ssim, make_images((1, 3, side, side)), gradient=True)
        for side in (256, 512, 1024, 2048, 4096)
    }
    jax.block_until_ready([contender.run() for contender in contenders.values()])
    unit, small_unit, factor = ("MiB", "bytes", 2**20) if memory else ("ms", "ns", 1e6)
    print(f"\n{'ssim, 1x3xSxS, value and gradient':48}{unit:>9}{small_unit + '/pixel':>13}")
    for side, cost in measure(contenders, rounds, memory).items():
        print(f"  S = {side:42}{cost:9.1f}{factor * cost / int(side) ** 2:13.1f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("sections", nargs="*", help=f"any of {', '.join(SECTIONS)}; default: all")
    parser.add_argument("--torch-python", default=sys.executable, help="has pytorch-msssim")
    parser.add_argument("--rounds", type=int, help="default: 15, or 3 for the large images")
    parser.add_argument("--memory", action="store_true", help="measure peak memory, not time")
    parser.add_argument("--best-peer", action="store_true", help="leave out the slower peers")
    args = parser.parse_args()
    if unknown := set(args.sections) - set(SECTIONS):
        parser.error(f"unknown sections {sorted(unknown)}; choose from {', '.join(SECTIONS)}")
    sections = args.sections or SECTIONS
    if args.memory:
        return_freed_memory()
    print(describe_setup())
    if "batch" in sections:
        compare("ssim", BATCH, args.rounds or 15, args)
    if "multiscale" in sections:
        compare("ms_ssim", BATCH, args.rounds or 15, args)
    if "4k" in sections:
        compare("ssim", ULTRA_HD, args.rounds or 3, args)
    if "scaling" in sections:
        scaling(args.rounds or 3, args.memory)


if __name__ == "__main__":
    main()
