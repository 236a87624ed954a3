"""What one replica does in a training step."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from gradreduce.bprop import mirror
from gradreduce.core.axis import Axis
from gradreduce.core.dtypes import widen
from gradreduce.core.paths import shown
from gradreduce.core.placement import Held, Placement, declare
from gradreduce.core.row_tensor import is_rows, map_values
from gradreduce.reducer import declare_reducer_state, share, starts_window, weighted
from gradreduce.sparse import Rows, apply_updates, sparse_value_and_grad
from gradreduce.training._dependence import local_keys, local_state, reads_value
from gradreduce.training._loss_scale import LossScale, LossScaleState, first_scale, next_scale
from gradreduce.training._optimizer import REDUCED, OptimizerState, ReducingOptimizer
from gradreduce.training._partition import Frozen, average, check_returned, combine, own_copy


class WindowLoss(NamedTuple):
    """The current window so far, over all replicas."""

    mean: Array
    weight: Array


@jax.tree_util.register_static
@dataclass(frozen=True)
class Layout:
    """What is known of a state while tracing. Leaves are named by their paths in the state."""

    local: frozenset[str]  # parameters and optimizer state that differ between replicas


class TrainState(NamedTuple):
    """Everything that training carries. Each array has a leading replica axis."""

    params: Any
    frozen: Frozen
    opt_state: OptimizerState
    model_state: Any
    key: Array | None
    loss_scale: LossScaleState | None
    step: Array
    weighted: tuple[()] | None = None  # () under a weight_fn: a mark for resizing, with no leaf
    window_loss: WindowLoss | None = None  # only where the optimizer reads a window's loss
    layout: Layout | None = None


@declare.register
def _declare(state: TrainState) -> Any:
    def place(path: Any, _: Any) -> Placement:
        is_local = state.layout is None or jax.tree_util.keystr(path) in state.layout.local
        return Placement(Held.PER_REPLICA if is_local else Held.REPLICATED)

    placed = jax.tree.map_with_path(place, state)
    reducer = declare_reducer_state(state.opt_state.reducer, state.weighted is not None)
    return placed._replace(opt_state=placed.opt_state._replace(reducer=reducer))


class Metrics(NamedTuple):
    """What a step reports."""

    loss: Array  # the mean over all replicas, weighted where there is a weight_fn
    aux: Any  # the loss's auxiliary output, stacked by replica
    skipped: Array  # whether an overflow made all replicas skip the update
    loss_scale: Array  # the scale for the next step; 1 without loss scaling


@dataclass(frozen=True)
class ReplicaStep:
    loss_fn: Callable[..., Any]
    optimizer: ReducingOptimizer
    has_aux: bool
    loss_scale: LossScale | None
    weight_fn: Callable[[Any], Any] | None
    rows: Rows | None

    def init(self, start: tuple[Any, Frozen, Any, Any], batch: Any) -> tuple[TrainState, None]:
        params, frozen, model_state, key = start
        scale = None if self.loss_scale is None else first_scale(self.loss_scale)
        grads_like = params
        if self.rows is not None and batch is not None:
            grads_like = sparse_value_and_grad(lambda *_: 0.0, self.rows)(params, batch)[1]
        opt_state = self.optimizer.init(params, grads_like)
        state = TrainState(params, frozen, opt_state, model_state, key, scale, jnp.int32(0))
        optimizer, reducer = self.optimizer.optimizer, self.optimizer.reducer
        marks = local_state(optimizer, reducer, params, value=None, grad=None, value_fn=None)
        local = {f".params{key}" for key in local_keys(reducer, params)} | {
            shown(path, ".opt_state.inner") for path, x in jax.tree.leaves_with_path(marks) if x
        }
        is_weighted = None if self.weight_fn is None else ()
        state = state._replace(weighted=is_weighted, layout=Layout(frozenset(local)))
        if reducer.accumulation_steps > 1 and reads_value(optimizer, reducer, params):
            state = state._replace(window_loss=WindowLoss(jnp.zeros(()), jnp.zeros(())))
        # A weak type would harden in the first step, and the second would compile again.
        return jax.tree.map(_strongly_typed, state), None

    def __call__(self, state: TrainState, batch: Any) -> tuple[tuple[TrainState, Any], Metrics]:
        axis = Axis.bind(self.optimizer.reducer.axis_name)
        loss_fn = functools.partial(self._loss, state, axis)
        weight = None if self.weight_fn is None else self.weight_fn(batch)
        grads, (own_loss, model_state, aux) = self._gradient(loss_fn, state, batch)
        loss = average(widen(own_loss), weight, axis)

        def value_fn(params: Any) -> Array:
            own = loss_fn(mirror(params, axis.names, mean_flag=True), batch)[0]
            return _mean_loss(own, weight, axis)

        value, window_loss = loss, state.window_loss
        if window_loss is not None:
            is_first = starts_window(state.opt_state.reducer)
            window_loss = _with_loss(window_loss, is_first, loss, weight, axis)
            value = window_loss.mean.astype(loss.dtype)
        # Line searches and schedules that watch the loss ask for these.
        extra = {"value": value, "grad": REDUCED, "value_fn": value_fn}
        updates, opt_state, window = self.optimizer.update(
            grads, state.opt_state, state.params, weight, extra
        )
        skipped = jnp.asarray(window.overflowed)
        model_state = average(model_state, weight, axis)
        scale, is_usable = state.loss_scale, jnp.array(True)
        if self.loss_scale is not None and scale is not None:
            scale = next_scale(self.loss_scale, scale, window.counts, skipped)
            is_usable = jnp.isfinite(loss) & ~skipped
        if weight is not None:
            is_usable &= axis.sum(jnp.asarray(weight, jnp.float32)) != 0
        state = state._replace(
            params=apply_updates(state.params, updates),
            opt_state=opt_state,
            model_state=jax.tree.map(
                functools.partial(_newer_if, is_usable), model_state, state.model_state
            ),
            loss_scale=scale,
            step=state.step + 1,
            window_loss=window_loss,
        )
        shown_scale = jnp.float32(1) if scale is None else scale.scale
        return (state, aux), Metrics(loss, None, skipped, shown_scale)

    def _gradient(self, loss_fn: Any, state: TrainState, batch: Any) -> tuple[Any, Any]:
        scale = None if state.loss_scale is None else state.loss_scale.scale

        def objective(params: Any, batch: Any) -> tuple[Array, Any]:
            outputs = loss_fn(params, batch)
            return outputs[0] if scale is None else widen(outputs[0]) * scale, outputs

        if self.rows is None:
            value_and_grad: Any = jax.value_and_grad(objective, has_aux=True)
        else:
            value_and_grad = sparse_value_and_grad(objective, self.rows, has_aux=True)
        (_, outputs), grads = value_and_grad(state.params, batch)
        if scale is not None:
            unscaled = functools.partial(map_values, lambda x: widen(x) / scale)
            grads = jax.tree.map(unscaled, grads, is_leaf=is_rows)
        # For a complex parameter, the loss rises along the conjugate of what JAX returns.
        conjugated = functools.partial(map_values, jnp.conj)
        return jax.tree.map(conjugated, grads, is_leaf=is_rows), outputs

    def _loss(self, state: TrainState, axis: Axis, params: Any, batch: Any) -> tuple[Any, Any, Any]:
        """Calls the user's loss, and returns `(loss, model_state, aux)` whatever its form."""
        keywords = {}
        if state.key is not None:
            step_key = jax.random.fold_in(state.key, state.step)
            keywords["key"] = jax.random.fold_in(step_key, axis.index())
        parts = ["loss"]
        if state.model_state is not None:
            keywords["model_state"] = own_copy(state.model_state, axis)
            parts.append("new_model_state")
        if self.has_aux:
            parts.append("aux")
        result = self.loss_fn(combine(params, state.frozen), batch, **keywords)
        outputs = dict(zip(parts, _checked_outputs(result, parts), strict=True))
        model_state = outputs.get("new_model_state")
        check_returned(model_state, state.model_state)
        return jnp.asarray(outputs["loss"]), model_state, outputs.get("aux")


def _checked_outputs(result: Any, parts: list[str]) -> tuple[Any, ...]:
    outputs = tuple(result) if isinstance(result, tuple | list) else (result,)
    if len(outputs) != len(parts):
        raise TypeError(
            f"The loss returned {len(outputs)} values, but must return ({', '.join(parts)}). "
            f"Pass has_aux=True for an auxiliary output, and model_state= to init for model state."
        )
    if jnp.shape(outputs[0]) != ():
        raise TypeError(
            f"The loss must be a scalar, but has shape {jnp.shape(outputs[0])}. Take its mean."
        )
    return outputs


def _mean_loss(own: Array, weight: Any, axis: Axis) -> Array:
    """The mean over replicas, with a gradient that `mirror` can average."""
    weight = jnp.asarray(1 if weight is None else weight, jnp.float32)
    return axis.sum(weighted(own, share(weight, axis.sum(weight))))


def _with_loss(
    window: WindowLoss, is_first: Array, loss: Array, weight: Any, axis: Axis
) -> WindowLoss:
    dtype = window.mean.dtype
    added = jnp.ones((), dtype) if weight is None else axis.sum(jnp.asarray(weight, dtype))
    earlier = jnp.where(is_first, 0, window.weight)
    total = earlier + added
    mean = weighted(window.mean, share(earlier, total)) + weighted(loss, share(added, total))
    return WindowLoss(mean.astype(dtype), total)


def _newer_if(condition: Array, new: Array, old: Array) -> Array:
    return jnp.where(condition, new if new.dtype == old.dtype else new.astype(old.dtype), old)


def _strongly_typed(x: Any) -> Array:
    x = jnp.asarray(x)
    return jnp.asarray(x, x.dtype) if jax.typeof(x).weak_type else x
