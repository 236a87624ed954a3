"""Reduce, then optimize: the part that `DistributedOptimizer` and `TrainStep` share."""

from collections.abc import Collection
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from gradreduce.core.axis import Axis
from gradreduce.core.paths import PyTree
from gradreduce.core.placement import declare
from gradreduce.core.row_tensor import cleared, densify, is_rows
from gradreduce.core.varying import cond_or_idle, sharded_like
from gradreduce.reducer import DistributedGradReducer, ReducerState, reduce_window
from gradreduce.sparse import RowwiseTransformation
from gradreduce.training._gradient import refuse_overwritten, refuse_reduced
from gradreduce.training._partition import without
from gradreduce.training._traits import Traits, given_traits, run_optimizer, stepped_part

# As the extra argument `grad`, stands for the reduced gradient.
REDUCED = object()


class OptimizerState(NamedTuple):
    reducer: ReducerState  # differs between replicas
    inner: optax.OptState


# In a step of the user's own, nothing says how the inner state is held.
declare.register(OptimizerState, lambda state: OptimizerState(declare(state.reducer), None))


class _DistributedTransformation(optax.GradientTransformationExtraArgs):  # type: ignore[misc]
    """Lets the plainest case of reducing twice be refused before anything is traced."""


def DistributedOptimizer(
    optimizer: optax.GradientTransformation, reducer: DistributedGradReducer | None = None
) -> optax.GradientTransformationExtraArgs:
    """An optax transformation that reduces gradients, then runs `optimizer` once a window.

    Call its `update` inside the mapped function, on each replica's own gradients. It hands
    `weight=` to the reducer and other keywords to `optimizer`. Until a window ends, and after one
    without any weight, its updates are zeros. RowTensors are made dense, unless `optimizer` is
    one of the row-wise ones.

    It goes outermost, with clipping, weight decay and `optax.apply_if_finite` inside it. Outside
    it, clipping would see one replica's gradient, and `apply_if_finite` would keep a replica with
    a NaN out of the collective, leaving the others waiting for good.

    >>> optimizer = gr.DistributedOptimizer(optax.sgd(0.5))
    >>> def updates(grads):
    ...     return optimizer.update(grads, optimizer.init(grads))[0]
    >>> jax.vmap(updates, axis_name="data")(jnp.array([1.0, 3.0])).tolist()
    [-1.0, -1.0]
    """
    chosen = DistributedGradReducer() if reducer is None else reducer
    check_parts(optimizer, chosen)

    def init(params: PyTree) -> OptimizerState:
        inner = optimizer.init(params)
        return OptimizerState(chosen.init(stepped_part(params, inner)), inner)

    def update(
        grads: PyTree,
        state: OptimizerState,
        params: PyTree = None,
        *,
        weight: Any = None,
        **extra: Any,
    ) -> tuple[optax.Updates, OptimizerState]:
        grads, axis = stepped_part(grads, state.inner), Axis.bind(chosen.axis_name)
        # Not in init, which does not know the keywords that the optimizer needs.
        traits = given_traits(optimizer, chosen, grads, state.inner, params, extra)
        refuse_overwritten(grads, traits.frozen)
        refuse_reduced(without(grads, traits.frozen | traits.local), axis)
        if chosen.accumulation_steps > 1:
            grads = densify(grads)  # init saw the parameters, so the buffers are dense
        sent = without(grads, unsent(traits, state.reducer))
        window = reduce_window(chosen, sent, state.reducer, weight)
        reduced = with_zeros(window.grads, grads)
        updates, inner = optimize(optimizer, window.counts, reduced, state.inner, params, extra)
        return updates, OptimizerState(window.state, inner)

    return _DistributedTransformation(init, update)


def check_parts(optimizer: object, reducer: object) -> None:
    if not all(callable(getattr(optimizer, name, None)) for name in ("init", "update")):
        raise TypeError(
            f"optimizer must be an optax transformation, such as optax.adam(1e-3); "
            f"got {optimizer!r}."
        )
    if isinstance(optimizer, _DistributedTransformation):
        raise TypeError(
            "This optimizer is already a DistributedOptimizer, so gradients would be reduced "
            "twice. Pass the plain optimizer and the reducer."
        )
    check_reducer(reducer)


def check_reducer(reducer: object) -> None:
    if not isinstance(reducer, DistributedGradReducer):
        raise TypeError(f"reducer must be a gr.DistributedGradReducer; got {reducer!r}.")


def unsent(traits: Traits, state: ReducerState) -> Collection[str]:
    """The frozen parameters, less any for which `state` was made with an entry."""
    kept = {*state.compressor, *state.accumulated}
    return {key for key in traits.frozen if not {key, f"{key}.value"} & kept}


def with_zeros(grads: PyTree, like: PyTree) -> PyTree:
    """`grads`, with zeros for each leaf of `like` that was not sent."""

    def filled(x: Any, grad: Any) -> Any:
        if grad is not None:
            return grad
        return (
            jnp.zeros(x.shape, x.dtype)
            if is_rows(x)
            else sharded_like(jnp.zeros(jnp.shape(x), jnp.result_type(x)), x)
        )

    return jax.tree.map(filled, like, grads, is_leaf=is_rows)


@jax.named_scope("optimizer")
def optimize(
    optimizer: optax.GradientTransformation,
    counts: Any,
    grads: PyTree,
    state: optax.OptState,
    params: PyTree,
    extra: dict[str, Any],
) -> tuple[optax.Updates, optax.OptState]:
    """The optimizer's updates and next state if the window counts, and otherwise no change."""

    def work() -> Any:
        given = stepped_part(grads, state)
        given = given if isinstance(optimizer, RowwiseTransformation) else densify(given)
        arguments = {**extra, "grad": given} if extra.get("grad") is REDUCED else extra
        return run_optimizer(optimizer, given, state, params, arguments)

    def rest(zeros: PyTree) -> Any:
        return jax.tree.map(cleared, zeros[0], is_leaf=is_rows), state

    result: tuple[optax.Updates, optax.OptState] = (
        work() if counts is True else cond_or_idle(counts, work, rest)
    )
    return result
