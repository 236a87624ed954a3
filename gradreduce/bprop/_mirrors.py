"""Mirrors: the identity going forward, a reduction going back."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from gradreduce.bprop._rules import (
    divisor_for,
    is_last_step,
    mirror_counted_step_rule,
    mirror_mini_step_rule,
    mirror_rule,
)
from gradreduce.core.axis import Axis, AxisName
from gradreduce.core.checks import (
    refuse_derivative,
    refuse_live_modules,
    refuse_replicated,
    refuse_sparse,
)
from gradreduce.core.paths import shown
from gradreduce.core.varying import Tree, vary_over, varying_axes

_SECOND_DERIVATIVE = (
    "A gradient that came through a mirror or reducer.wrap cannot be differentiated again. Take "
    "the inner gradient inside the loss, or reduce it with bprop.all_reduce."
)


def mirror(
    x: Tree, axis_name: AxisName, *, mean_flag: bool = False, dev_num: int | None = None
) -> Tree:
    """Returns `x`, and sums its gradient over the replicas.

    With `mean_flag` the sum is divided by `dev_num`, by default the replica count.
    """
    axis = Axis.bind(axis_name)
    divisor_for(axis, mean_flag, dev_num)
    return with_backward_rule(
        x, axis, lambda dout, _: mirror_rule(dout, axis_name, mean_flag=mean_flag, dev_num=dev_num)
    )


def mirror_mini_step(
    x: Tree,
    accumulated: Any,
    axis_name: AxisName,
    *,
    do_mirror: bool | Array,
    mean_flag: bool = False,
    dev_num: int | None = None,
) -> Tree:
    """Returns `x`, and reduces its gradient only on the last micro-step of a window.

    Early on, the gradient is the local one, scaled as in `mirror`; add it to `accumulated`.
    With `do_mirror`, which may be traced, it is the whole window's gradient over all replicas.
    """

    def rule(dout: Any, sums: Any, flag: Any) -> Any:
        return mirror_mini_step_rule(
            dout, sums, axis_name, do_mirror=flag, mean_flag=mean_flag, dev_num=dev_num
        )

    axis = Axis.bind(axis_name)
    divisor_for(axis, mean_flag, dev_num)
    return _accumulation_mirror(x, accumulated, do_mirror, axis, rule)


def mirror_counted_step(
    x: Tree,
    step: int | Array,
    accumulated: Any,
    axis_name: AxisName,
    *,
    grad_accumulation_step: int,
    mean_flag: bool = False,
    dev_num: int | None = None,
) -> Tree:
    """Like `mirror_mini_step`, but the caller adds every gradient to `accumulated`.

    `step` counts from 1. After `step == grad_accumulation_step`, `accumulated` is the window's
    gradient. That last addition rounds differently on each replica, so parameters can drift
    apart in their last bits: prefer `mirror_mini_step`.
    """

    def rule(dout: Any, sums: Any, step: Any) -> Any:
        return mirror_counted_step_rule(
            dout,
            step,
            sums,
            axis_name,
            grad_accumulation_step=grad_accumulation_step,
            mean_flag=mean_flag,
            dev_num=dev_num,
        )

    axis = Axis.bind(axis_name)
    divisor_for(axis, mean_flag, dev_num)
    is_last_step(step, grad_accumulation_step)
    return _accumulation_mirror(x, accumulated, step, axis, rule)


def _accumulation_mirror(
    x: Tree, accumulated: Any, when: Any, axis: Axis, rule: Callable[[Any, Any, Any], Any]
) -> Tree:
    for path, leaf in jax.tree.leaves_with_path(x):
        if is_differentiable(leaf):
            refuse_replicated(leaf, shown(path, "x"), axis)
    if isinstance(when, jax.core.Tracer):
        return with_backward_rule(x, axis, lambda dout, op: rule(dout, *op), (accumulated, when))
    return with_backward_rule(x, axis, lambda dout, sums: rule(dout, sums, when), accumulated)


def is_differentiable(leaf: Any) -> bool:
    return isinstance(leaf, Array | np.ndarray) and jnp.issubdtype(leaf.dtype, jnp.inexact)


def with_backward_rule(
    x: Tree, axis: Axis, rule: Callable[[Any, Any], Any], operands: Any = None
) -> Tree:
    """Returns `x` through one `custom_vjp` whose backward pass is `rule(dout, operands)`.

    `dout` is local to the replica, and has None for each leaf that cannot be differentiated.
    """
    refuse_live_modules(x, "The first argument")
    refuse_sparse(x, "The first argument")
    structure: Any
    leaves, structure = jax.tree.flatten(x)
    floats = [leaf if is_differentiable(leaf) else None for leaf in leaves]
    input_types = [None if leaf is None else varying_axes(leaf) for leaf in floats]

    @jax.custom_vjp
    def identity(floats: list[Any], operands: Any) -> Any:
        return jax.tree.map(axis.vary, floats)

    def backward(operands: Any, dout: list[Any]) -> tuple[list[Any], None]:
        grads = rule(
            jax.tree.unflatten(structure, refuse_derivative(dout, _SECOND_DERIVATIVE)), operands
        )
        return [
            None if names is None else vary_over(grad, names)
            for grad, names in zip(structure.flatten_up_to(grads), input_types, strict=True)
        ], None

    identity.defvjp(lambda floats, operands: (identity(floats, None), operands), backward)
    mirrored = identity(floats, lax.stop_gradient(operands))
    result: Tree = jax.tree.unflatten(
        structure,
        [leaf if new is None else new for leaf, new in zip(leaves, mirrored, strict=True)],
    )
    return result
