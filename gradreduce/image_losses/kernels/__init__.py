"""SSIM of whole planes with its derivative, by the kernel that suits the platform."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_batching import custom_vmap
from jax.custom_derivatives import SymbolicZero

from gradreduce.core.backend import Kernel, branch_by_platform, kernel_by_platform, stored
from gradreduce.image_losses._conventions import Window
from gradreduce.image_losses.kernels import formula, tiles, xla
from gradreduce.image_losses.kernels.formula import Job, Operands, Units


class Level(NamedTuple):
    """Two stacks of planes or volumes, and which of their pixels are valid. None means all."""

    x: Array
    y: Array
    valid: Array | None


class Means(NamedTuple):
    """Two means for each plane that add up to 1. Float32 holds the smaller one more precisely.

    `windows` counts the positions that they are taken over. With none, they are 0 and 1.
    """

    dissimilarity: Array
    similarity: Array
    windows: Array


def ssim_at_each_position(level: Level, units: Units, window: Window) -> Array:
    """NaN where the window does not lie wholly on valid pixels."""
    stats, _ = xla.statistics(Operands(level.x, level.y, units), window)
    values = 1 - _not_negative(formula.dissimilarity(stats, True))
    if level.valid is None:
        return values
    return jnp.where(_whole_windows(level.valid, window), values, jnp.nan)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def level_means(job: Job, levels: Sequence[Level], units: Units) -> Means:
    """Each plane's means, with the levels on the last axis, largest first.

    Only the last level sees the job's luminance.
    """
    return _run(job, levels, units)[0]


def _level_means_jvp(
    job: Job, primals: tuple[Any, ...], tangents: tuple[Any, ...]
) -> tuple[Means, Means]:
    # A plane has one score, so its whole gradient can be taken while its statistics are in cache.
    # That gradient is all that reverse mode stores, and it serves forward mode too.
    by_sign = {1: [level.x for level in tangents[0]], -1: [level.y for level in tangents[0]]}
    signs = tuple(sign for sign in by_sign if not isinstance(by_sign[sign][0], SymbolicZero))
    means, gradients = _run(dataclasses.replace(job, signs=signs), *primals)
    change = jnp.zeros_like(means.dissimilarity)
    for sign, of_levels in zip(signs, gradients, strict=True):
        pairs = zip(of_levels, by_sign[sign], strict=True)
        change += jnp.stack([(g * tangent).sum(job.window.axes) for g, tangent in pairs], -1)
    change /= jnp.maximum(means.windows, 1)
    return means, Means(change, -change, jnp.zeros_like(means.windows))


level_means.defjvp(_level_means_jvp, symbolic_zeros=True)


@xla.jit()
def _run(job: Job, levels: Sequence[Level], units: Units) -> tuple[Means, list[list[Array]]]:
    """The means, and for each of the job's signs each level's gradient of its summed dissimilarity.

    The levels lie side by side, so that one kernel is compiled and launched for them all.
    """
    window, first = job.window, levels[0].x
    sides = np.array([level.x.shape[-window.rank :] for level in levels])
    lefts = [0, *itertools.accumulate(map(int, sides[:, -1]))]
    # Which level each column of positions belongs to; those between two belong to none.
    columns = np.arange(lefts[-1] - window.margin)
    owners = np.array(
        [(a <= columns) & (columns < b - window.margin) for a, b in itertools.pairwise(lefts)]
    )

    x, y, valid = (_side_by_side(parts, lefts) for parts in zip(*levels, strict=True))
    counted = None if valid is None else _whole_windows(valid, window)
    lit = None
    if len(levels) > 1:
        inside = _inside_levels(first.ndim, owners.T @ (sides - window.margin))
        counted = inside if counted is None else inside & counted
        lit = jnp.asarray(owners[-1]).reshape((1,) * (first.ndim - 1) + (-1,))
    results = _sums_and_gradients(job, Operands(x, y, units, counted, lit))

    def per_level(sums: Array) -> Array:
        sums = sums.reshape(*sums.shape[: -window.rank], 1, len(columns))
        return jnp.where(owners.reshape((1,) * (sums.ndim - 2) + owners.shape), sums, 0).sum(-1)

    if valid is None or counted is None:
        positions = [math.prod(map(int, side - window.margin)) for side in sides]
        count = jnp.asarray(positions, first.dtype).reshape(
            (1,) * (first.ndim - window.rank) + (-1,)
        )
    else:
        count = per_level(counted.sum(window.axes[:-1], first.dtype, keepdims=True))
    unlike, *alike = (per_level(sums) / jnp.maximum(count, 1) for sums in results[: job.sums])
    similarity = jnp.where(count > 0, alike[0], 1) if alike else 1 - unlike
    places = [
        (..., *map(slice, side[:-1]), slice(left, left + side[-1]))
        for side, left in zip(sides, lefts, strict=False)
    ]
    means = Means(_not_negative(unlike), similarity, count)
    return means, [[gradient[place] for place in places] for gradient in results[job.sums :]]


def _side_by_side(parts: Sequence[Any], lefts: Sequence[int]) -> Any:
    """Joins arrays along their last axis, filling up with zeros those smaller than the first."""
    if len(parts) == 1 or parts[0] is None:
        return parts[0]
    # Pads and a concatenation would take twice as long to compile.
    zeros = jnp.zeros_like(parts[0][..., :1])
    whole: Array = stored(jnp.broadcast_to(zeros, (*zeros.shape[:-1], lefts[-1])))
    for part, left in zip(parts, lefts, strict=False):
        whole = lax.dynamic_update_slice_in_dim(whole, part, left, -1)
    return whole


def _inside_levels(ndim: int, extents: Any) -> Array:
    """True at the positions that lie in a level, given how far each column's level extends."""
    shape = (*extents.max(0)[:-1], len(extents))
    inside = [
        lax.broadcasted_iota(jnp.int32, shape, axis) < jnp.broadcast_to(np.int32(ends), shape)
        for axis, ends in enumerate(extents.T[:-1])
    ]
    return functools.reduce(jnp.logical_and, inside).reshape((1,) * (ndim - len(shape)) + shape)


def _whole_windows(valid: Array, window: Window) -> Array:
    """True at the positions where every pixel under the window is valid."""
    for axis in window.axes:
        span = [1] * valid.ndim
        span[axis] = window.size
        valid = lax.reduce_window(valid, True, lax.bitwise_and, span, [1] * valid.ndim, "VALID")
    return valid


def _sums_and_gradients(job: Job, operands: Operands) -> list[Array]:
    if _may_be_sharded(operands.x + operands.y):
        return xla.sums_and_gradients(job, operands)
    if operands.x.dtype != jnp.float32:
        return _in_xla(job, operands)
    return _operation(job, jax.tree.structure(operands))(operands)


def _in_xla(job: Job, operands: Operands) -> list[Array]:
    return branch_by_platform(
        cpu=lambda: tiles.sums_and_gradients(job, operands),
        default=lambda: xla.sums_and_gradients(job, operands),
    )


@functools.cache
def _operation(job: Job, structure: Any) -> Callable[[Operands], list[Array]]:
    """The float32 kernels as one operation, which traces only the one that the platform runs."""

    def kernel(in_xla: Callable[[Job, Operands], list[Array]], *fused_for: str) -> Kernel:
        def run(*leaves: Array) -> list[Array]:
            operands = jax.tree.unflatten(structure, leaves)
            if job.window.implementation in fused_for:
                # Pallas is slow to import, so it is loaded only for those who choose it.
                from gradreduce.image_losses.kernels import gpu

                if gpu.can_run(job, operands.x):
                    return gpu.sums_and_gradients(job, operands)
            return in_xla(job, operands)

        return run

    def results(x: tuple[int, ...], *_: Any) -> list[tuple[tuple[int, ...], Any]]:
        rank = job.window.rank
        columns = (*x[:-rank], *[1] * (rank - 1), x[-1] - job.window.margin)
        return [(shape, jnp.float32) for shape in [columns] * job.sums + [x] * len(job.signs)]

    call = kernel_by_platform(
        "ssim",
        results,
        cpu=kernel(tiles.sums_and_gradients, "interpret"),
        cuda=kernel(xla.sums_and_gradients, "interpret", "pallas"),
        default=kernel(xla.sums_and_gradients, "interpret"),
    )
    batchable = custom_vmap(lambda operands: list(call(*jax.tree.leaves(operands))))

    @batchable.def_vmap
    def as_more_planes(size: int, is_batched: Any, operands: Operands) -> Any:
        whole = jax.tree.map(lambda v, has: v if has else v[None], operands, is_batched[0])
        x, y = (jnp.broadcast_to(v, (size, *v.shape[1:])) for v in (whole.x, whole.y))
        batched = batchable(whole._replace(x=x, y=y))
        return batched, [True] * len(batched)

    operation: jax.custom_jvp[list[Array]] = jax.custom_jvp(lambda operands: batchable(operands))
    operation.defjvp(functools.partial(jax.jvp, functools.partial(_in_xla, job)))
    return operation


def _may_be_sharded(values: Array) -> bool:
    """A loop over tiles, or a Pallas kernel, would gather such an array onto every device."""
    mesh = jax.typeof(values).sharding.mesh
    return any(size > 1 for name, size in mesh.shape.items() if name not in mesh.manual_axes)


def _not_negative(values: Array) -> Array:
    """Rounding could take SSIM past 1 where y is -x, and both of its factors are -1."""
    return jnp.where(values < 0, 0, values)
