"""Runs the kernel over whole planes: tile by tile on a CPU, all at once elsewhere."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero

from gradreduce.image_losses import _kernel
from gradreduce.image_losses._fences import BranchFence, Fence, barrier_fence
from gradreduce.image_losses._frame import Frame
from gradreduce.image_losses._jit import jit
from gradreduce.image_losses._tiles import Tiling
from gradreduce.image_losses._window import Window


class Means(NamedTuple):
    """Two means for each plane that add up to 1. Float32 holds the smaller one more precisely."""

    dissimilarity: jax.Array
    similarity: jax.Array


def dissimilarity_map(x: jax.Array, y: jax.Array, frame: Frame, window: Window) -> jax.Array:
    """1 - SSIM at each position of the window."""

    def run(fence: Fence) -> jax.Array:
        return _kernel.dissimilarity(_kernel.statistics(x, y, frame, window, fence), True)

    values: jax.Array = lax.platform_dependent(
        cpu=lambda: run(BranchFence()), default=lambda: run(barrier_fence)
    )
    return _not_negative(values)


@functools.partial(jax.custom_jvp, nondiff_argnums=(3, 4))
def plane_means(x: jax.Array, y: jax.Array, frame: Frame, window: Window, luminance: bool) -> Means:
    """Each plane's mean SSIM; without `luminance`, its mean contrast and structure term."""
    return _run(_Job(window, luminance, signs=()), x, y, frame)[0]


def _plane_means_jvp(
    window: Window, luminance: bool, primals: tuple[Any, ...], tangents: tuple[Any, ...]
) -> tuple[Means, Means]:
    # A plane has one score, so its whole gradient can be taken while its statistics are in cache.
    # That gradient is all that reverse mode stores, and it serves forward mode too.
    by_sign = {1: tangents[0], -1: tangents[1]}
    signs = tuple(sign for sign in by_sign if not isinstance(by_sign[sign], SymbolicZero))
    means, gradients = _run(_Job(window, luminance, signs), *primals)
    changes = [(g * by_sign[sign]).sum((-2, -1)) for sign, g in zip(signs, gradients, strict=True)]
    change = sum(changes, jnp.zeros_like(means.dissimilarity))
    return means, Means(change, -change)


plane_means.defjvp(_plane_means_jvp, symbolic_zeros=True)


@dataclasses.dataclass(frozen=True)
class _Job:
    window: Window
    luminance: bool
    signs: tuple[int, ...]


@jit("job")
def _run(job: _Job, x: jax.Array, y: jax.Array, frame: Frame) -> tuple[Means, list[jax.Array]]:
    """The means, and the gradient of the dissimilarity for each of the job's signs."""
    rows, columns = (side - job.window.size + 1 for side in x.shape[-2:])
    weight = jnp.asarray(1 / (rows * columns), x.dtype)
    dissimilarity, similarity, *gradients = lax.platform_dependent(
        cpu=lambda: _on_cpu(job, x, y, frame, weight),
        default=lambda: _at_once(job, x, y, frame, weight, barrier_fence),
    )
    return Means(_not_negative(dissimilarity), similarity), gradients


def _at_once(
    job: _Job, x: jax.Array, y: jax.Array, frame: Frame, weights: jax.Array, fence: Fence
) -> list[jax.Array]:
    stats = _kernel.statistics(x, y, frame, job.window, fence)
    return _kernel.sums_and_gradients(stats, weights, job.window, job.luminance, job.signs, fence)


def _on_cpu(
    job: _Job, x: jax.Array, y: jax.Array, frame: Frame, weight: jax.Array
) -> list[jax.Array]:
    zeros = jnp.zeros_like(x + y)  # Sharded, or varying over a mesh axis, if either image is.
    tiling = Tiling.plan(x.shape, margin=job.window.size - 1) if x.size else None
    if tiling is None or len(tiling.starts) == 1 or _may_be_sharded(zeros):
        return _at_once(job, x, y, frame, weight, BranchFence())
    x, y, frame = jax.tree.map(lambda v: v.reshape(-1, *v.shape[-2:]), (x, y, frame))

    def add_tile(
        wholes: list[jax.Array], tile: tuple[jax.Array, jax.Array]
    ) -> tuple[list[jax.Array], None]:
        start, repeats = list(tile[0]), tile[1]
        parts = _at_once(
            job,
            tiling.cut(x, start),
            tiling.cut(y, start),
            Frame(*(lax.dynamic_slice_in_dim(v, start[0], tiling.shape[0]) for v in frame)),
            tiling.weights(weight, repeats),
            # With a condition that is the same on each turn, JAX would split the branches up.
            BranchFence(always=start[0] < len(x)),
        )
        return [tiling.add(w, part, start) for w, part in zip(wholes, parts, strict=True)], None

    empty = [zeros[..., 0, 0]] * 2 + [zeros] * len(job.signs)
    return lax.scan(add_tile, empty, (jnp.asarray(tiling.starts), jnp.asarray(tiling.repeats)))[0]


def _may_be_sharded(values: jax.Array) -> bool:
    """A loop over tiles would gather such an array onto every device."""
    mesh = jax.typeof(values).sharding.mesh
    return any(size > 1 for name, size in mesh.shape.items() if name not in mesh.manual_axes)


def _not_negative(values: jax.Array) -> jax.Array:
    """Rounding could take SSIM past 1 where y is -x, and both of its factors are -1."""
    return jnp.where(values < 0, 0, values)
