"""One replica's gradient, and the refusal of losses whose gradient must not be reduced."""

from collections.abc import Callable, Collection
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend import core

from gradreduce.core.axis import Axis
from gradreduce.core.dtypes import widen
from gradreduce.core.jax_private import traced_origin
from gradreduce.core.paths import plain_keys, shown
from gradreduce.core.row_tensor import is_rows
from gradreduce.reducer import SCOPE
from gradreduce.sparse import sparse_value_and_grad
from gradreduce.training._jaxprs import (
    UNMARKED,
    Collective,
    Marks,
    Spreading,
    called,
    collectives,
    marks_of,
)

_MIRROR_SCOPE = "gradreduce.mirror"  # around the backward rule of `wrap` and of each mirror
_SEED, _INPUT, _EXCHANGED = (frozenset([object()]) for _ in range(3))

_CARRIED = (
    "{} is state that comes back as a gradient to be written over it, as Flax's fp8 scales do. "
    "Reducing and stepping it would train it like a weight. Train such a model with "
    "jax.value_and_grad under jit, or keep this leaf out of the parameters."
)


@jax.named_scope("gradient")
def differentiate(
    loss_fn: Callable[[Any], tuple[Any, ...]],
    params: Any,
    axis: Axis,
    *,
    seed: Any = 1.0,
    is_empty: Array | None = None,
    rows: Callable[[], Any] | None = None,
    frozen: Collection[str] = (),
) -> tuple[Any, Any]:
    """The gradient of `seed * loss_fn(params)[0]`, and all that `loss_fn` returned.

    Args:
        is_empty: Whether this replica's seed is zero. Its loss may then be NaN, and adds nothing.
        rows: Gives the tables whose gradients are to be sparse, with their ids.
        frozen: The paths of parameters whose gradients will not be used.
    """

    def gradient(params: Any, seed: Array) -> tuple[Any, Any]:
        def objective(params: Any) -> tuple[Array, Any]:
            outputs = loss_fn(params)
            return widen(outputs[0]) * seed, outputs

        if rows is None:
            return tuple(jax.grad(objective, has_aux=True)(params))
        (_, outputs), grads = sparse_value_and_grad(objective, rows, has_aux=True)(params)
        return grads, outputs

    traced, shapes = jax.make_jaxpr(gradient, return_shape=True)(params, seed)
    arguments = [*jax.tree.leaves(params), seed]
    inputs = [_INPUT if isinstance(x, jax.core.Tracer) else UNMARKED for x in traced.consts]
    inputs += [_INPUT] * (len(arguments) - 1) + [_SEED]
    spread = Spreading()
    marks = jax.tree.unflatten(jax.tree.structure(shapes), spread(traced, inputs))[0]
    found = [x for x in spread.found if x.axes & set(axis.names)]
    _refuse_reducing_loss(found)
    _refuse_seedless(marks, frozen)

    def emptied(x: Array) -> Array:
        if is_empty is None or not jnp.issubdtype(x.dtype, jnp.inexact):
            return x
        return jnp.where(is_empty & ~jnp.isfinite(x), 0, x)

    if is_empty is not None and any(x.marks & _SEED for x in found):
        results = _run_emptied(traced, arguments, inputs[-len(arguments) :], emptied)[0]
    else:
        results = core.jaxpr_as_fun(traced)(*arguments)
    grads, outputs = jax.tree.unflatten(jax.tree.structure(shapes), results)
    return jax.tree.map(emptied, grads), outputs


def checked_outputs(result: Any, parts: list[str]) -> dict[str, Any]:
    """What the user's loss returned, by the names in `parts`, of which "loss" is the first."""
    outputs = tuple(result) if isinstance(result, tuple | list) else (result,)
    if len(outputs) != len(parts):
        raise TypeError(
            f"The loss returned {len(outputs)} values, but must return ({', '.join(parts)}). "
            f"Pass has_aux=True for an auxiliary output, and model_state= to init for model state."
        )
    loss = jnp.asarray(outputs[0])
    if loss.shape:
        raise TypeError(f"The loss must be a scalar, but has shape {loss.shape}. Take its mean.")
    if not jnp.issubdtype(loss.dtype, jnp.floating):
        raise TypeError(f"The loss must be a real float, but is {loss.dtype}.")
    return dict(zip(parts, (loss, *outputs[1:]), strict=True))


def refuse_overwritten(params: Any, frozen: Collection[str] = ()) -> None:
    for path, _ in jax.tree.leaves_with_path(params):
        is_carried = "_overwrite_with_gradient" in plain_keys(path)
        if is_carried and jax.tree_util.keystr(path) not in frozen:
            raise ValueError(_CARRIED.format(shown(path, "params")))


def refuse_reduced(grads: dict[str, Any], axis: Axis) -> None:
    """Refuses gradients that, in the program being traced, came out of a reduction over `axis`."""
    origins = {key: traced_origin(x.values if is_rows(x) else x) for key, x in grads.items()}
    listed = next((listed for _, listed in origins.values() if listed is not None), None)
    if listed is None:
        return
    equations = listed()
    made = {x for equation in equations for x in equation.outvars}
    given = (x for equation in equations for x in equation.invars if isinstance(x, core.Var))
    marks = {x: _INPUT for x in given if x not in made}
    _Reducing(axis).along(equations, marks)
    for key, (variable, _) in origins.items():
        if marks_of([variable], marks) == [_EXCHANGED]:
            raise ValueError(
                f"grads{key} came from reducer.wrap, a mirror or a reducer, so it would be reduced "
                f"twice. Give a DistributedOptimizer the gradient of the plain loss."
            )


class _Reducing(Spreading):
    """Leaves only one mark on what a reducer or a mirror gives, unless the loss itself calls it."""

    def __init__(self, axis: Axis) -> None:
        super().__init__()
        self._names = set(axis.names)

    def through(self, equation: Any, marks: Marks, scope: str) -> Marks:
        if _MIRROR_SCOPE in scope or (SCOPE in scope and "jvp(" not in scope):
            is_exchange = any(axes & self._names for axes, _ in collectives(equation))
            return _EXCHANGED if is_exchange or marks & _EXCHANGED else marks
        return _INPUT if equation.primitive.name == "axis_index" else marks


def _refuse_reducing_loss(found: list[Collective]) -> None:
    # A reducer that the loss calls going forward, as on statistics, is also met going back.
    forward = any(SCOPE in x.scope and not x.marks & _SEED for x in found)
    for collective in found:
        is_reducer = SCOPE in collective.scope and not forward
        if collective.marks & _SEED and (is_reducer or _MIRROR_SCOPE in collective.scope):
            raise TypeError(
                "loss_fn came from reducer.wrap or holds a mirror, so gradients would be reduced "
                "twice. Pass the plain loss and the reducer."
            )


def _refuse_seedless(marks: Any, frozen: Collection[str]) -> None:
    """A true gradient is linear in the seed. What ignores it, beside those, is something else."""
    refuse_overwritten(marks, frozen)
    named = jax.tree.leaves_with_path(marks, is_leaf=is_rows)
    dense = {jax.tree_util.keystr(path): x for path, x in named if not is_rows(x)}
    seedless = [key for key, x in dense.items() if x == _INPUT and key not in frozen]
    if seedless and any(x & _SEED for x in dense.values()):
        raise ValueError(_CARRIED.format(f"params{seedless[0]}"))


def _run_emptied(
    traced: Any, arguments: list[Any], inputs: list[Marks], emptied: Callable[[Array], Array]
) -> tuple[list[Any], list[Marks]]:
    """Runs a gradient's jaxpr, emptying this replica's cotangents before they meet the others'.

    A masked mean over no examples turns a zero seed into NaN, which a collective would spread.
    """
    jaxpr = getattr(traced, "jaxpr", traced)
    values = dict(zip(jaxpr.constvars, getattr(traced, "consts", ()), strict=True))
    values.update(zip(jaxpr.invars, arguments, strict=True))
    marks = dict(zip(jaxpr.invars, inputs, strict=True))

    def read(atoms: list[Any]) -> tuple[list[Any], list[Marks]]:
        operands = [values[x] if isinstance(x, core.Var) else x.val for x in atoms]
        return operands, marks_of(atoms, marks)

    for equation in jaxpr.eqns:
        primitive, (operands, given) = equation.primitive, read(equation.invars)
        mixed = UNMARKED.union(*given)
        exchanges = bool(mixed & _SEED) and any(collectives(equation))
        if exchanges and (body := called(equation)) is not None:
            if equation.params.get("prevent_cse"):  # keeps jax.checkpoint from storing its inside
                operands = lax.optimization_barrier(operands)
            results, reached = _run_emptied(body, operands, given, emptied)
        else:
            mixed |= _EXCHANGED if exchanges else UNMARKED
            if mixed & _EXCHANGED:
                operands = [
                    emptied(x) if own & _SEED and not own & _EXCHANGED else x
                    for x, own in zip(operands, given, strict=True)
                ]
            with equation.ctx.manager:
                results = primitive.bind(*operands, **primitive.get_bind_params(equation.params))
            results = results if primitive.multiple_results else [results]
            reached = [mixed] * len(results)
        values.update(zip(equation.outvars, results, strict=True))
        marks.update(zip(equation.outvars, reached, strict=True))
    return read(jaxpr.outvars)
