"""SSIM and MS-SSIM beside dm_pix, pytorch-msssim and scikit-image, in one run.

python benchmarks/ssim.py [batch] [multiscale] [4k] [scaling] [volume] [first-call]
    [--memory] [--torch-python PYTHON] [--baseline CHECKOUT]

On an accelerator the default is the section `accelerator`, which needs no peer.
"""

import argparse
import contextlib
import functools
import importlib
import itertools
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import jax
import numpy as np
from numpy.typing import NDArray
from skimage.metrics import structural_similarity
from ssim_memory import peak_mib, return_freed_memory

from gradreduce import image_losses
from gradreduce.cli._measure import describe_setup, median_ms

Images = NDArray[np.float32]  # Two NCHW batches, stacked.
BATCH, ULTRA_HD, FULL_HD = (8, 3, 256, 256), (1, 3, 2160, 3840), (5, 5, 1080, 1920)
PHOTOGRAPHS = [(321, 481), (384, 512), (427, 640), (512, 768), (600, 400), (333, 500)]
CPU_SECTIONS = ("batch", "multiscale", "4k", "scaling", "volume", "first-call")
SECTIONS = (*CPU_SECTIONS, "accelerator")
GAUSSIAN = {"gaussian_weights": True, "use_sample_covariance": False}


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


def in_scikit_image(images: Images, **options: Any) -> Contender:
    score = functools.partial(structural_similarity, data_range=1.0, **options)
    return in_this_process(lambda: np.mean(list(map(score, *images))))


@functools.cache
def other_checkout(folder: Path) -> ModuleType:
    """The image losses of another version of this package, loaded beside ours."""

    def unload() -> dict[str, ModuleType]:
        return {name: sys.modules.pop(name) for name in [*sys.modules] if "gradreduce" in name}

    ours = unload()
    sys.path.insert(0, str(folder))
    module = importlib.import_module("gradreduce.image_losses")
    sys.path.pop(0)
    unload()
    sys.modules.update(ours)
    if not Path(str(module.__file__)).is_relative_to(folder):
        sys.exit(f"{folder} holds no gradreduce package. Pass --baseline a checkout's root.")
    return module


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
            if args.baseline:
                theirs = getattr(other_checkout(args.baseline), metric)
                contenders["baseline"] = in_jax(theirs, images, gradient)
                contenders["baseline, channels-last"] = in_jax(theirs, channels_last, gradient)
            for layout in ("channels-last", "contiguous"):
                contenders[f"pytorch-msssim, {layout}"] = Contender(
                    functools.partial(ask, "score", metric, layout, gradient),
                    functools.partial(ask, "memory", metric, layout, gradient),
                )
            if metric == "ssim":
                import dm_pix

                contenders["dm_pix, channels-last"] = in_jax(dm_pix.ssim, channels_last, gradient)
                if not gradient:
                    contenders["scikit-image"] = in_scikit_image(images, channel_axis=0, **GAUSSIAN)
            if args.best_peer:
                for name in ("pytorch-msssim, contiguous", "dm_pix, channels-last", "scikit-image"):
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
        print(f"  {name:46}{cost:9.1f}{cost / costs['gradreduce']:8.2f}{scores[name]:10.6f}")


def scaling(
    title: str, metric: Any, shapes: list[tuple[int, ...]], gradient: bool, args: argparse.Namespace
) -> None:
    contenders = {str(shape): in_jax(metric, make_images(shape), gradient) for shape in shapes}
    jax.block_until_ready([contender.run() for contender in contenders.values()])
    unit, small_unit, factor = ("MiB", "bytes", 2**20) if args.memory else ("ms", "ns", 1e6)
    print(f"\n{title:48}{unit:>9}{small_unit + '/pixel':>13}")
    costs = measure(contenders, args.rounds or 3, args.memory)
    for shape, cost in zip(shapes, costs.values(), strict=True):
        print(f"  {shape!s:46}{cost:9.1f}{factor * cost / np.prod(shape[2:]):13.1f}")


def volume(args: argparse.Namespace) -> None:
    images = make_images((1, 128, 128, 128))
    for convention, options in ((None, GAUSSIAN), ("skimage", {})):
        ours = functools.partial(image_losses.ssim, data_format="NDHW", convention=convention)
        contenders = {
            "gradreduce": in_jax(ours, images, gradient=False),
            "scikit-image": in_scikit_image(images, **options),
        }
        report(f"ssim, 128^3, convention={convention}", contenders, args.rounds or 7, args.memory)
    ours = functools.partial(image_losses.ssim, data_format="NCDHW")
    shapes = [(1, 1, side, side, side) for side in (64, 128, 192, 256)]
    scaling("ssim of a volume, forward", ours, shapes, False, args)
    scaling("ssim of a volume, value and gradient", ours, shapes, True, args)


def first_call(args: argparse.Namespace) -> None:
    """An eager call on each of several new sizes of photograph, tracing and compiling included."""
    jax.config.update("jax_enable_compilation_cache", False)
    libraries = {"gradreduce": image_losses}
    if args.baseline:
        libraries["baseline"] = other_checkout(args.baseline)
    seconds: dict[str, list[float]] = {name: [] for name in libraries}
    for size, (k, (name, library)) in itertools.product(PHOTOGRAPHS, enumerate(libraries.items())):
        # On equal sizes, the second library would find operations that the first has traced.
        x, y = np.uint8(255 * make_images((size[0] + 16 * k, size[1] - 16 * k, 3)))
        start = time.perf_counter()
        library.ms_ssim(x, y).block_until_ready()
        seconds[name].append(time.perf_counter() - start)
    print(f"\n{'ms_ssim, first call on a new shape':48}{'s':>9}{'ratio':>8}")
    medians = {name: statistics.median(runs) for name, runs in seconds.items()}
    for name, median in medians.items():
        print(f"  {name:46}{median:9.2f}{median / medians['gradreduce']:8.2f}")


def accelerator(args: argparse.Namespace) -> None:
    """Both implementations, and fused-ssim if --torch-python has it."""
    images = make_images(args.shape)
    x, y = jax.device_put(list(images))
    print(
        f"\n{f'ssim, {args.shape}, value and gradient':48}{'ms':>9}{'temporaries':>13}{'loss':>10}"
    )
    for name in ("xla", "pallas"):
        loss = image_losses.SSIM(data_format="NCHW", implementation=name).loss
        step = jax.jit(jax.value_and_grad(loss)).lower(x, y).compile()
        ms = median_ms({name: functools.partial(step, x, y)}, args.rounds or 30)[name]
        temporaries = step.memory_analysis().temp_size_in_bytes / x.nbytes
        print(f"  {name:46}{ms:9.2f}{temporaries:12.1f}x{step(x, y)[0]:10.6f}", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        np.save(path := Path(folder, "images.npy"), images)
        peer = [args.torch_python, Path(__file__).with_name("ssim_fused_peer.py"), path]
        subprocess.run(peer, check=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("sections", nargs="*", help=f"any of {', '.join(SECTIONS)}")
    parser.add_argument("--torch-python", default=sys.executable, help="has the peers")
    parser.add_argument(
        "--baseline", type=lambda path: Path(path).resolve(), help="another version's checkout"
    )
    parser.add_argument("--shape", type=int, nargs=4, default=FULL_HD, help="for `accelerator`")
    parser.add_argument("--rounds", type=int, help="default: 15, or 3 for the large images")
    parser.add_argument("--memory", action="store_true", help="measure peak memory, not time")
    parser.add_argument("--best-peer", action="store_true", help="leave out the slower peers")
    args = parser.parse_args()
    if unknown := set(args.sections) - set(SECTIONS):
        parser.error(f"unknown sections {sorted(unknown)}; choose from {', '.join(SECTIONS)}")
    sections = args.sections or (
        CPU_SECTIONS if jax.default_backend() == "cpu" else ["accelerator"]
    )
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
        shapes = [(1, 3, side, side) for side in (256, 512, 1024, 2048, 4096)]
        scaling("ssim, value and gradient", image_losses.ssim, shapes, True, args)
    for name, section in {
        "volume": volume,
        "first-call": first_call,
        "accelerator": accelerator,
    }.items():
        if name in sections:
            section(args)


if __name__ == "__main__":
    main()
