"""Runs the kernel over whole planes: tile by tile on a CPU, all at once elsewhere."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero

from gradreduce.image_losses import _kernel
from gradreduce.image_losses._fences import BranchFence, Fence, barrier_fence
from gradreduce.image_losses._frame import Frame, choose_frame
from gradreduce.image_losses._tiles import Tiling
from gradreduce.image_losses._window import Window


def dissimilarity_map(x: jax.Array, y: jax.Array, max_val: jax.Array, window: Window) -> jax.Array:
    """1 - SSIM at each position of the window."""
    frame = choose_frame(x, y, max_val, window)

    def run(fence: Fence) -> jax.Array:
        return _kernel.dissimilarity(_kernel.statistics(x, y, frame, window, fence), True)

    values: jax.Array = lax.platform_dependent(
        cpu=lambda: run(BranchFence()), default=lambda: run(barrier_fence)
    )
    return _not_negative(values)


@functools.partial(jax.custom_jvp, nondiff_argnums=(3, 4))
def mean_dissimilarity(
    x: jax.Array, y: jax.Array, max_val: jax.Array, window: Window, luminance: bool
) -> jax.Array:
    """Each plane's mean of 1 - SSIM; without `luminance`, of 1 - its other factor."""
    return _run(_Job(window, luminance, signs=()), x, y, max_val)[0]


def _mean_dissimilarity_jvp(
    window: Window, luminance: bool, primals: tuple[Any, ...], tangents: tuple[Any, ...]
) -> tuple[jax.Array, jax.Array]:
    # A plane has one score, so its whole gradient can be taken while its statistics are in cache.
    # That gradient is all that reverse mode stores, and it serves forward mode too.
    by_sign = {1: tangents[0], -1: tangents[1]}
    signs = tuple(sign for sign in by_sign if not isinstance(by_sign[sign], SymbolicZero))
    means, *gradients = _run(_Job(window, luminance, signs), *primals)
    changes = [(g * by_sign[sign]).sum((-2, -1)) for sign, g in zip(signs, gradients, strict=True)]
    return means, sum(changes, jnp.zeros_like(means))


mean_dissimilarity.defjvp(_mean_dissimilarity_jvp, symbolic_zeros=True)


@dataclasses.dataclass(frozen=True)
class _Job:
    window: Window
    luminance: bool
    signs: tuple[int, ...]

    def at_once(
        self, x: jax.Array, y: jax.Array, frame: Frame, weights: jax.Array, fence: Fence
    ) -> list[jax.Array]:
        stats = _kernel.statistics(x, y, frame, self.window, fence)
        return _kernel.sums_and_gradients(
            stats, weights, self.window, self.luminance, self.signs, fence
        )

    def in_tiles(
        self, x: jax.Array, y: jax.Array, frame: Frame, weight: jax.Array
    ) -> list[jax.Array]:
        # A loop cannot step along an axis that is sharded over devices.
        if x.size == 0 or any(jax.typeof(x + y).sharding.spec):
            return self.at_once(x, y, frame, weight, BranchFence())
        batch, margin = x.shape[:-2], self.window.size - 1
        x, y, frame = jax.tree.map(lambda v: v.reshape(-1, *v.shape[-2:]), (x, y, frame))
        planes, height, width = x.shape
        tiling = Tiling.plan(planes, height - margin, width - margin, margin)

        def add_tile(
            wholes: list[jax.Array], tile: tuple[jax.Array, jax.Array]
        ) -> tuple[list[jax.Array], None]:
            start, repeats = list(tile[0]), tile[1]
            parts = self.at_once(
                tiling.cut(x, start),
                tiling.cut(y, start),
                Frame(*(lax.dynamic_slice_in_dim(v, start[0], tiling.shape[0]) for v in frame)),
                tiling.weights(weight, repeats),
                # A condition that is the same on each turn would be moved out of the loop.
                BranchFence(always=start[0] < planes),
            )
            return [tiling.add(w, part, start) for w, part in zip(wholes, parts, strict=True)], None

        if len(tiling.starts) == 1:
            results = self.at_once(x, y, frame, weight, BranchFence())
        else:
            zeros = jnp.zeros_like(x + y)  # Varies over a mesh axis if either image does.
            empty = [zeros[:, 0, 0], *[zeros] * len(self.signs)]
            results, _ = lax.scan(add_tile, empty, (tiling.starts, tiling.repeats))
        return [result.reshape(batch + result.shape[1:]) for result in results]


@functools.partial(jax.jit, static_argnames="job")
def _run(job: _Job, x: jax.Array, y: jax.Array, max_val: jax.Array) -> list[jax.Array]:
    """Each plane's mean, then its gradient for each of the job's signs."""
    rows, columns = (side - job.window.size + 1 for side in x.shape[-2:])
    weight = jnp.asarray(1 / (rows * columns), x.dtype)
    frame = choose_frame(x, y, max_val, job.window)
    means, *gradients = lax.platform_dependent(
        cpu=lambda: job.in_tiles(x, y, frame, weight),
        default=lambda: job.at_once(x, y, frame, weight, barrier_fence),
    )
    return [_not_negative(means), *gradients]


def _not_negative(values: jax.Array) -> jax.Array:
    """Rounding could take SSIM past 1 where y is -x, and both of its factors are -1."""
    return jnp.where(values < 0, 0, values)
