"""Reads from an optimizer's jaxpr what each of its results depends on."""

from collections.abc import Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.extend import core

from gradreduce.core.axis import Axis, axis_names
from gradreduce.core.row_tensor import densify
from gradreduce.reducer import DistributedGradReducer, treatments

Marks = frozenset[Hashable]

_GIVE_ALL_THE_SAME = ("psum", "pmax", "pmin", "all_gather")


def local_keys(reducer: DistributedGradReducer, tree: Any) -> set[str]:
    return {key for key, treatment in treatments(reducer, tree).items() if treatment is None}


def local_state(optimizer: Any, reducer: DistributedGradReducer, grads: Any, **extra: Any) -> Any:
    """Which leaves of the optimizer's state local gradients reach. Shared updates they may not."""
    local = local_keys(reducer, grads)
    if not local:
        return None
    stand_ins = {"value": jnp.float32(0), "value_fn": optax.tree.sum}
    marked = dict.fromkeys(local, frozenset(axis_names(reducer.axis_name)))
    extra = {name: stand_ins.get(name, value) for name, value in extra.items()}
    updates, state = _reached(optimizer, reducer, grads, marked, extra)
    if any(
        x and jax.tree_util.keystr(p) not in local for p, x in jax.tree.leaves_with_path(updates)
    ):
        raise ValueError(
            f"The optimizer mixes leaves, as clip_by_global_norm and apply_if_finite do, so the "
            f"local params{min(local)} would make shared parameters differ between replicas. "
            f"Give local and shared leaves an optimizer each with optax.partition."
        )
    return state


def reads_value(optimizer: Any, reducer: DistributedGradReducer, params: Any) -> bool:
    """Whether `optimizer` uses the loss. It may not use `value_fn`, which a window cannot offer."""

    def refuse(*_: Any, **__: Any) -> None:
        raise ValueError(
            "The optimizer calls value_fn, as a line search does, but with accumulation_steps the "
            "window's earlier batches are gone. Use accumulation_steps=1, or an optimizer without "
            "one, such as optax.lbfgs(learning_rate, linesearch=None)."
        )

    extra = {"value": None, "grad": None, "value_fn": refuse}
    marked = {"value": frozenset([object()])}
    return any(jax.tree.leaves(_reached(optimizer, reducer, params, marked, extra)))


def _reached(
    optimizer: Any, reducer: DistributedGradReducer, like: Any, marked: Any, extra: dict[str, Any]
) -> Any:
    """The marks that reach the updates and the state, in any number of steps."""

    def update(tree: Any, value: Any, state: Any) -> Any:
        given = {name: {"grad": tree, "value": value}.get(name, x) for name, x in extra.items()}
        return optax.with_extra_args_support(optimizer).update(tree, state, tree, **given)

    tree = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), jax.eval_shape(densify, like)
    )
    unbound = [(name, 2) for name in axis_names(reducer.axis_name) if Axis.find(name) is None]
    start = jax.make_jaxpr(optimizer.init, axis_env=unbound, return_shape=True)(tree)[1]
    traced, shapes = jax.make_jaxpr(update, axis_env=unbound, return_shape=True)(tree, 0.0, start)
    keys = [*(jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(tree)), "value"]
    given = [marked.get(key, frozenset()) for key in keys]
    state: list[Marks] = [frozenset()] * len(jax.tree.leaves(start))
    while True:
        results = _spread(traced, given + state)
        grown = [old | new for old, new in zip(state[::-1], results[::-1], strict=False)][::-1]
        if grown == state:
            return jax.tree.unflatten(jax.tree.structure(shapes), results)
        state = grown


def _spread(traced: Any, inputs: Sequence[Marks]) -> list[Marks]:
    """The marks of each output. One that names an axis ends at a collective over that axis."""
    jaxpr = getattr(traced, "jaxpr", traced)
    marks = dict(zip(jaxpr.invars, inputs, strict=True))

    def read(x: Any) -> Marks:
        return marks.get(x, frozenset()) if isinstance(x, core.Var) else frozenset()

    for equation in jaxpr.eqns:
        results = _through(equation, [read(x) for x in equation.invars])
        marks.update(zip(equation.outvars, results, strict=True))
    return [read(x) for x in jaxpr.outvars]


def _through(equation: Any, inputs: list[Marks]) -> list[Marks]:
    name, params = equation.primitive.name, equation.params
    if name == "cond":
        branches = [_spread(branch, inputs[1:]) for branch in params["branches"]]
        return [inputs[0].union(*marks) for marks in zip(*branches, strict=True)]
    if name in ("jit", "checkpoint", "custom_jvp_call", "custom_vjp_call"):
        return _spread(params.get("jaxpr") or params["call_jaxpr"], inputs)
    mixed: Marks = frozenset().union(*inputs)
    if name.startswith(_GIVE_ALL_THE_SAME) and not params.get("axis_index_groups"):
        mixed -= set(axis_names(params.get("axes") or params["axis_name"]))
    return [mixed] * len(equation.outvars)
