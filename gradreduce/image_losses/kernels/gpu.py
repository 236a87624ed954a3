"""SSIM and its gradient as two Pallas kernels for NVIDIA GPUs, compiled by Mosaic GPU.

Each program walks down a strip of 128 columns, one to a thread. The window's pass along a row is
shifted loads, which hit the cache; its pass down the columns reads the last rows' results, which
stay in registers. So no shared memory is needed, and only the slopes are written between the two
kernels. The last strip of an axis is moved back to fit, and writes the same values again.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.sharding import ManualAxisType

from gradreduce.core.backend import has_mosaic_gpu
from gradreduce.image_losses.kernels import formula
from gradreduce.image_losses.kernels.formula import Job, Operands, Statistics, Units

Ref = Any
Launcher = Callable[[Callable[..., None], int, list[ShapeDtypeStruct]], Callable[..., Any]]

_LANES = 128
_MOST_ROWS = 64  # Taller strips repeat fewer rows of margin, but leave fewer programs.
_LARGEST_WINDOW = 15  # Each row of the window takes four of a thread's registers.
_MOST_PIXELS = 1_800_000_000  # Indices are 32-bit, and the slopes are wider than the images.


def can_run(job: Job, x: Array) -> bool:
    window = job.window
    return (
        window.rank == 2
        and window.size <= _LARGEST_WINDOW
        and x.shape[-1] - window.margin >= _LANES
        and 0 < x.size < _MOST_PIXELS
        and (window.implementation == "interpret" or has_mosaic_gpu())
    )


def sums_and_gradients(job: Job, operands: Operands) -> list[Array]:
    """The results that `Job` describes, for float32 operands."""
    x, y, units, counted, lit = operands
    batch, (height, width) = x.shape[:-2], x.shape[-2:]

    def stacked(values: Array) -> Array:
        return jnp.broadcast_to(values, batch + values.shape[-2:]).reshape(-1, *values.shape[-2:])

    flags = {}
    if counted is not None:
        is_shared = math.prod(counted.shape[:-2]) == 1
        flags["counted"] = (
            counted.reshape(1, *counted.shape[-2:]) if is_shared else stacked(counted)
        )
    if lit is not None:
        flags["lit"] = lit.ravel()
    scalars = jnp.stack([stacked(field).ravel() for field in jax.tree.leaves(units)])
    plan = _Plan(job, units.are_converted, tuple(flags), height, width)
    launch = _interpreted if job.window.implementation == "interpret" else _compiled
    as_floats = (flag.astype(x.dtype) for flag in flags.values())
    results = _both_kernels(plan, launch, stacked(x), stacked(y), scalars, *as_floats)
    return [result.reshape(*batch, *result.shape[1:]) for result in results]


@dataclasses.dataclass(frozen=True)
class _Plan:
    """What the kernels are compiled for. `flags` names the optional operands that they get."""

    job: Job
    are_converted: bool
    flags: tuple[str, ...]
    height: int
    width: int

    @property
    def positions(self) -> tuple[int, int]:
        return self.height - self.job.window.margin, self.width - self.job.window.margin

    def units(self, scalars: Ref, plane: Array) -> Units:
        scale, x_offset, y_offset, max_val = (scalars[k, plane] for k in range(4))
        return Units(scale, x_offset, y_offset, max_val, self.are_converted)


def _both_kernels(
    plan: _Plan, launch: Launcher, x: Array, y: Array, scalars: Array, *flags: Array
) -> list[Array]:
    def run(
        body: Callable[..., None], sides: tuple[int, int], shapes: list[Any], *operands: Any
    ) -> Any:
        def program(index: Array, *refs: Ref) -> None:
            body(plan, _Strip.at(index, sides), *refs)

        outputs = [ShapeDtypeStruct(s, x.dtype, manual_axis_type=ManualAxisType()) for s in shapes]
        return launch(program, len(x) * math.prod(_Strip.counts(sides)), outputs)(*operands)

    job, (rows, columns), margin = plan.job, plan.positions, plan.job.window.margin
    shapes = [(len(x), _Strip.counts(plan.positions)[0], columns)] * job.sums
    if job.signs:
        # The slopes have margins at both sides, never written, so that no load is out of bounds.
        shapes += [(len(x), rows, columns + 2 * margin)] * (2 + len(job.signs))
    results = run(_forward, plan.positions, shapes, x, y, scalars, *flags)
    sums = [of_strips.sum(1, keepdims=True) for of_strips in results[: job.sums]]
    if not job.signs:
        return sums
    written = np.pad(np.ones(columns, np.float32), margin)
    operands = x, y, scalars, written, *results[job.sums :]
    return [
        *sums,
        *run(_backward, (plan.height, plan.width), [x.shape] * len(job.signs), *operands),
    ]


class _Strip(NamedTuple):
    """One program's share of a plane. Its rows above `first_new` are also the strip above's."""

    plane: Array
    down: Array
    top: Array
    left: Array
    first_new: Array
    rows: int

    @staticmethod
    def counts(sides: tuple[int, int]) -> tuple[int, int]:
        return math.ceil(sides[0] / _MOST_ROWS), math.ceil(sides[1] / _LANES)

    @classmethod
    def at(cls, index: Array, sides: tuple[int, int]) -> "_Strip":
        downs, acrosses = cls.counts(sides)
        rows = math.ceil(sides[0] / downs)
        line, across = lax.div(index, acrosses), lax.rem(index, acrosses)
        plane, down = lax.div(line, downs), lax.rem(line, downs)
        top = jnp.minimum(down * rows, sides[0] - rows)
        left = jnp.minimum(across * _LANES, sides[1] - _LANES)
        return cls(plane, down, top, left, down * rows, rows)

    def lanes(self, shift: int = 0) -> Any:
        return pl.ds(self.left + shift, _LANES)

    def row(self, turn: Array) -> Array:
        """The turns that fill the window write over the first row, whose own turn comes later."""
        return self.top + jnp.maximum(turn, 0)


def _forward(plan: _Plan, strip: _Strip, x: Ref, y: Ref, scalars: Ref, *refs: Ref) -> None:
    job, window, plane = plan.job, plan.job.window, strip.plane
    flags, outputs = dict(zip(plan.flags, refs, strict=False)), refs[len(plan.flags) :]
    units, taps = plan.units(scalars, plane), window.taps
    lit = flags["lit"][strip.lanes()] if "lit" in flags else None

    def moments(terms: Sequence[Array]) -> tuple[Array, Array]:
        mean = formula.weighted_sum(terms, taps)
        return mean, formula.variance(terms, mean, taps)

    def along_row(turn: Array) -> list[Array]:
        places = [
            (plane, strip.top + turn + window.margin, strip.lanes(k)) for k in range(len(taps))
        ]
        s, d = zip(*(units.sum_and_difference(x[at], y[at]) for at in places), strict=True)
        return [*moments(s), *moments(d)]

    def down_columns(turn: Array, runs: list[Any], totals: list[Array]) -> list[Array]:
        means, between = zip(*map(moments, runs[::2]), strict=True)
        within = (formula.weighted_sum(run, taps) for run in runs[1::2])
        variances = tuple(map(lax.add, between, within))
        stats = Statistics(window, units, means, variances, None if lit is None else lit > 0)
        maps = formula.maps(stats, job)
        if "counted" in flags:
            own = plane if flags["counted"].shape[0] > 1 else 0
            counted = flags["counted"][own, strip.row(turn), strip.lanes()]
            maps = [jnp.where(counted > 0, values, 0) for values in maps]
        for slopes, values in zip(outputs[job.sums :], maps[job.sums :], strict=True):
            slopes[plane, strip.row(turn), strip.lanes(window.margin)] = values
        is_new = (strip.top + turn >= strip.first_new).astype(jnp.float32)
        return [total + is_new * values for total, values in zip(totals, maps, strict=False)]

    zeros = _zeros_like(x[plane, strip.top, strip.lanes()])
    totals = _walk(strip, window.margin, along_row, down_columns, [zeros] * 4, [zeros] * job.sums)
    for sums, total in zip(outputs, totals, strict=False):
        sums[plane, strip.down, strip.lanes()] = total


def _backward(
    plan: _Plan, strip: _Strip, x: Ref, y: Ref, scalars: Ref, written: Ref, *refs: Ref
) -> None:
    window, signs, plane = plan.job.window, plan.job.signs, strip.plane
    slopes, outputs = refs[: -len(signs)], refs[-len(signs) :]
    units, taps = plan.units(scalars, plane), window.taps
    is_written = [written[strip.lanes(k)] > 0 for k in range(len(taps))]

    def along_row(turn: Array) -> list[Array]:
        wanted = strip.top + turn
        row = jnp.clip(wanted, 0, plan.positions[0] - 1)
        exists = (row == wanted).astype(jnp.float32)

        def shifts(ref: Ref) -> list[Array]:
            return [
                jnp.where(w, ref[plane, row, strip.lanes(k)], 0) for k, w in enumerate(is_written)
            ]

        return [exists * formula.weighted_sum(shifts(ref), taps) for ref in slopes]

    def down_columns(turn: Array, runs: list[Any], nothing: list[Array]) -> list[Array]:
        at = plane, strip.row(turn), strip.lanes()
        spread = [formula.weighted_sum(run, taps) for run in runs]
        gradients = formula.gradients(units.sum_and_difference(x[at], y[at]), units, spread, signs)
        for output, gradient in zip(outputs, gradients, strict=True):
            output[at] = gradient
        return nothing

    zeros = _zeros_like(x[plane, strip.top, strip.lanes()])
    _walk(strip, window.margin, along_row, down_columns, [zeros] * len(slopes), [])


def _zeros_like(row: Array) -> Array:
    """Zeros that are laid out over the threads as `row` is. `0 * row` would keep a NaN."""
    return (row > jnp.inf).astype(row.dtype)


def _walk(
    strip: _Strip,
    margin: int,
    along_row: Callable[[Array], list[Array]],
    down_columns: Callable[[Array, list[Any], list[Array]], list[Array]],
    blank: list[Array],
    totals: list[Array],
) -> Any:
    """Gives `down_columns` each of `along_row`'s results from the last `margin + 1` turns.

    The turns that fill the window have negative numbers. Unrolled, they take minutes to compile.
    """

    def turn(number: Array, carry: Any) -> Any:
        recent = [*carry[0], along_row(number)]
        return recent[1:], down_columns(number, list(zip(*recent, strict=True)), carry[1])

    return lax.fori_loop(-margin, strip.rows, turn, ([blank] * margin, totals))[1]


def _compiled(
    program: Callable[..., None], count: int, outputs: list[Any], interpret: Any = False
) -> Any:
    return pl.kernel(
        lambda *refs: program(lax.axis_index("strip"), *refs),
        out_type=outputs,
        mesh=plgpu.Mesh(grid=(count,), grid_names=("strip",)),
        interpret=interpret,
        name="fused_ssim",
    )


def _interpreted(program: Callable[..., None], count: int, outputs: list[Any]) -> Any:
    return pl.pallas_call(
        lambda *refs: program(pl.program_id(0), *refs), outputs, grid=(count,), interpret=True
    )
