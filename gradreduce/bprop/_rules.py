"""The mirrors' backward rules, as functions of the gradient, which may hold RowTensors."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from gradreduce.core.axis import Axis, AxisName
from gradreduce.core.checks import refuse_summed, whole_number
from gradreduce.core.dtypes import widen
from gradreduce.core.paths import shown
from gradreduce.core.row_tensor import RowTensor, check_single, is_rows, map_values
from gradreduce.core.varying import Tree
from gradreduce.exchange import Exchange, divide, gather_rows, run, sum_exactly


def mirror_rule(
    dout: Tree, axis_name: AxisName, *, mean_flag: bool = False, dev_num: int | None = None
) -> Tree:
    """The backward rule of `mirror`: `s * AR(dout)`. RowTensors are all-gathered.

    `AR` is the sum over replicas, and `s` is `1 / dev_num` with `mean_flag`, else 1.
    """
    axis = Axis.bind(axis_name)
    leaves, structure = _local_leaves(dout, axis)
    divisor = divisor_for(axis, mean_flag, dev_num)
    result: Tree = structure.unflatten(run([_reduce(x, axis, divisor) for x in leaves], axis))
    return result


def mirror_mini_step_rule(
    dout: Tree,
    accumulated: Any,
    axis_name: AxisName,
    *,
    do_mirror: bool | Array,
    mean_flag: bool = False,
    dev_num: int | None = None,
) -> Tree:
    """The backward rule of `mirror_mini_step`.

    It gives `s * dout`, or with `do_mirror` the final gradient `AR(accumulated + s * dout)`.
    For a RowTensor, `accumulated` is the sum (`+`) of the earlier results, or None if there were
    none, and `do_mirror` must be a Python bool, as the two results differ in shape.
    """
    axis = Axis.bind(axis_name)
    divisor = divisor_for(axis, mean_flag, dev_num)
    return _accumulation_rule(dout, accumulated, axis, divisor, do_mirror, subtract=False)


def mirror_counted_step_rule(
    dout: Tree,
    step: int | Array,
    accumulated: Any,
    axis_name: AxisName,
    *,
    grad_accumulation_step: int,
    mean_flag: bool = False,
    dev_num: int | None = None,
) -> Tree:
    """The backward rule of `mirror_counted_step`.

    It gives `s * dout`, or at the last step `AR(accumulated + s * dout) - accumulated`.
    RowTensors work as in `mirror_mini_step_rule`, and need `step` as a Python int.
    """
    axis = Axis.bind(axis_name)
    divisor = divisor_for(axis, mean_flag, dev_num)
    is_last = is_last_step(step, grad_accumulation_step)
    return _accumulation_rule(dout, accumulated, axis, divisor, is_last, subtract=True)


def divisor_for(axis: Axis, mean_flag: bool, dev_num: int | None) -> int:
    count = axis.size if dev_num is None else whole_number("dev_num", dev_num)
    return count if mean_flag else 1


def is_last_step(step: int | Array, steps: int) -> bool | Array:
    whole_number("grad_accumulation_step", steps)
    if jnp.ndim(step) == 0 and not isinstance(step, jax.core.Tracer) and int(step) > steps:
        raise ValueError(
            f"step is {step}, beyond grad_accumulation_step={steps}. Count from 1 in each window."
        )
    return step == steps


def _accumulation_rule(
    dout: Tree, accumulated: Any, axis: Axis, divisor: int, is_last: Any, subtract: bool
) -> Tree:
    leaves, structure = _local_leaves(dout, axis)
    sums = _matching_sums(leaves, structure, accumulated)
    leaves = [
        x.to_dense() if is_rows(x) and z is not None and not is_rows(z) else x
        for x, z in zip(leaves, sums, strict=True)
    ]
    scaled = [map_values(lambda x: divide(widen(x), divisor), x) for x in leaves]

    def last() -> list[Any]:
        windows = [x if z is None else z + x for x, z in zip(scaled, sums, strict=True)]
        totals = run([_reduce(window, axis, 1) for window in windows], axis)
        totals = jax.tree.map(axis.vary, totals)
        return narrowed(
            [
                total + map_values(jnp.negative, z) if subtract and z is not None else total
                for total, z in zip(totals, sums, strict=True)
            ]
        )

    def narrowed(results: list[Any]) -> list[Any]:
        return [_in_dtype(x, like.dtype) for x, like in zip(results, leaves, strict=True)]

    branch = _choose(is_last, has_rows=any(map(is_rows, leaves)))
    result: Tree = structure.unflatten(branch(last, lambda: narrowed(scaled)))
    return result


def _in_dtype(leaf: Any, dtype: Any) -> Any:
    return map_values(lambda x: x.astype(dtype), leaf)


def _choose(is_last: Any, has_rows: bool) -> Callable[..., Any]:
    if jnp.ndim(is_last) != 0:
        raise ValueError(f"do_mirror and step must be scalars; got shape {jnp.shape(is_last)}.")
    if not isinstance(is_last, jax.core.Tracer):
        return lambda last, early: last() if is_last else early()
    if has_rows:
        raise ValueError(
            "A RowTensor grows when it is gathered, so do_mirror or step must be a Python value, "
            "not a traced one. DistributedGradReducer(accumulation_steps=...) has no such limit."
        )
    return lambda last, early: lax.cond(is_last, last, early)


def _reduce(leaf: Any, axis: Axis, divisor: int) -> Exchange[Any]:
    if isinstance(leaf, RowTensor):
        gathered = yield from gather_rows(leaf, axis)
        return map_values(lambda values: divide(values, divisor), gathered)
    return (yield from sum_exactly(leaf, divisor))


def _local_leaves(dout: Any, axis: Axis) -> tuple[list[Any], Any]:
    named, structure = jax.tree.flatten_with_path(jax.tree.map(jnp.asarray, dout), is_leaf=is_rows)
    for path, leaf in named:
        if is_rows(leaf):
            check_single(leaf, shown(path, "dout"))
        refuse_summed(leaf, shown(path, "dout"), axis)
    return [leaf for _, leaf in named], structure


def _matching_sums(leaves: list[Any], structure: Any, accumulated: Any) -> list[Any]:
    if accumulated is None:
        return [None] * len(leaves)
    try:
        sums = structure.flatten_up_to(accumulated)
    except ValueError as error:
        raise ValueError(f"accumulated must have the gradient's structure. {error}") from None
    for position, (leaf, z) in enumerate(zip(leaves, sums, strict=True)):
        if z is None:
            continue
        shapes = [x.dense_shape if is_rows(x) else jnp.shape(x) for x in (z, leaf)]
        if shapes[0] != shapes[1]:
            raise ValueError(
                f"accumulated has shape {shapes[0]} where the gradient has {shapes[1]}. "
                f"Start each window from zeros of the gradient's shape."
            )
        if is_rows(z) and not is_rows(leaf):
            sums[position] = z.to_dense()
    return list(sums)
