"""The three stages of a training step: a replica's gradient, the exchange, and the update."""

import functools
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from gradreduce.core.axis import Axis
from gradreduce.core.dtypes import widen
from gradreduce.core.placement import Held, Placement, declare
from gradreduce.core.row_tensor import is_rows, map_values, with_parts
from gradreduce.reducer import (
    DistributedGradReducer,
    ReducerState,
    Reduction,
    declare_reducer_state,
    flush_window,
    reduce_window,
    share,
    starts_window,
    weighted,
)
from gradreduce.sparse import Rows, apply_updates, sparse_value_and_grad
from gradreduce.training._gradient import checked_outputs, differentiate
from gradreduce.training._loss_scale import (
    LossScale,
    LossScaleState,
    OverflowWatch,
    first_scale,
    next_scale,
)
from gradreduce.training._mesh import Layout
from gradreduce.training._optimizer import REDUCED, OptimizerState, optimize, unsent, with_zeros
from gradreduce.training._partition import (
    Frozen,
    average,
    by_path,
    call_with_shared,
    changes,
    check_returned,
    combine,
    map_by_path,
    own_copy,
    without,
)
from gradreduce.training._traits import Traits

_SLIGHT = 2.0**-56  # a part of a weight that even float64 rounds away

# Gives the loss over all replicas at some parameters, and its exact gradient.
Objective = Callable[[Any], tuple[Array, Any]]


class WindowLoss(NamedTuple):
    """The current window so far, over all replicas."""

    mean: Array
    weight: Array


class TrainState(NamedTuple):
    """Everything that training carries. Arrays have a leading replica axis, unless sharded."""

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
    window_start: Any = None  # the model state to go back to, where a long window may be skipped


@declare.register
def _declare(state: TrainState) -> Any:
    def place(path: str, _: Any) -> Placement | None:
        if state.layout is None:  # pickled by a version that did not know
            return None
        if path in state.layout.sharded:
            return Placement(Held.SHARDED)
        return Placement(Held.PER_REPLICA if path in state.layout.local else Held.REPLICATED)

    reducer = declare_reducer_state(state.opt_state.reducer, state.weighted is not None)
    return with_reducer(map_by_path(place, with_reducer(state, None)), reducer)


def with_reducer(state: TrainState, reducer: Any) -> TrainState:
    return state._replace(opt_state=state.opt_state._replace(reducer=reducer))


class _Unpacked(NamedTuple):
    loss: Array
    aux: Any
    skipped: Array
    loss_scale: Array


@jax.tree_util.register_pytree_with_keys_class
class Metrics(_Unpacked):
    """What a step reports. It unpacks into the first four.

    Attributes:
        loss: The mean over all replicas, weighted where there is a `weight_fn`.
        aux: The loss's auxiliary output, stacked by this process's replicas.
        skipped: Whether an overflow made all replicas skip the update.
        loss_scale: The scale for the next step; 1 without loss scaling.
        grad_norm: The norm of the reduced gradient, before any clipping; 0 within a window.
    """

    grad_norm: Any = None

    def __new__(
        cls, loss: Any, aux: Any, skipped: Any, loss_scale: Any, grad_norm: Any = None
    ) -> "Metrics":
        metrics = super().__new__(cls, loss, aux, skipped, loss_scale)
        metrics.grad_norm = grad_norm
        return metrics

    def _asdict(self) -> dict[str, Any]:
        return {**super()._asdict(), "grad_norm": self.grad_norm}

    def _replace(self, **changed: Any) -> "Metrics":
        return Metrics(**self._asdict() | changed)

    def __repr__(self) -> str:
        return f"{super().__repr__()[:-1]}, grad_norm={self.grad_norm!r})"

    def tree_flatten_with_keys(self) -> tuple[Any, None]:
        return [(jax.tree_util.GetAttrKey(name), x) for name, x in self._asdict().items()], None

    @classmethod
    def tree_unflatten(cls, _: None, fields: Any) -> "Metrics":
        return cls(*fields)


class Own(NamedTuple):
    """What a replica brings to the exchange beside its gradient."""

    loss: Array
    weight: Array | None
    reducer_weight: Array | None
    model_state: dict[str, Array]  # the leaves that the loss changed, by path


class Agreed(NamedTuple):
    """What all replicas take from the exchange beside the gradient. A flush has only a verdict."""

    counts: Array | None  # None where every update ends a window that counts
    skipped: Array
    is_first: Array | None = None
    loss: Array | None = None
    weight: Array | None = None
    model_state: Any = None


@dataclass(frozen=True)
class ReplicaStep:
    """`gradient` and `exchange` run on each replica. `apply` may also run on global arrays."""

    loss_fn: Callable[..., Any]
    optimizer: Any
    reducer: DistributedGradReducer
    has_aux: bool
    loss_scale: LossScale | None
    weight_fn: Callable[[Any], Any] | None
    rows: Rows | None
    traits: Traits

    @property
    def local(self) -> frozenset[str]:
        """The paths in the state of the leaves, outside the reducer's, that replicas differ in."""
        inner = {f".opt_state.inner{path}" for path in self.traits.local_state}
        return frozenset({f".params{path}" for path in self.traits.local} | inner)

    @property
    def _goes_back(self) -> bool:
        return self.loss_scale is not None and self.reducer.accumulation_steps > 1

    def grads_like(self, params: Any, batch: Any) -> Any:
        if self.rows is not None and batch is not None:
            params = sparse_value_and_grad(lambda *_: 0.0, self.rows)(params, batch)[1]
        return without(params, self.traits.frozen)

    def first_state(self, start: tuple[Any, Frozen, Any, Any], reducer: Any) -> TrainState:
        params, frozen, model_state, key = start
        scale = None if self.loss_scale is None else first_scale(self.loss_scale)
        accumulates = self.reducer.accumulation_steps > 1
        nothing = WindowLoss(jnp.zeros(()), jnp.zeros(()))
        state = TrainState(
            params=params,
            frozen=frozen,
            opt_state=OptimizerState(reducer, self.optimizer.init(params)),
            model_state=model_state,
            key=key,
            loss_scale=scale,
            step=jnp.int32(0),
            weighted=None if self.weight_fn is None else (),
            window_loss=nothing if accumulates and self.traits.reads_value else None,
            layout=Layout(local=self.local, unsent=self.traits.frozen),
            window_start=model_state if self._goes_back else None,
        )
        # A weak type would harden in the first step, and the second would compile again.
        typed: TrainState = jax.tree.map(_strongly_typed, state)
        return typed

    def init(self, start: Any, batch: Any, _: None) -> tuple[TrainState, None]:
        return self.first_state(start, self.reducer.init(self.grads_like(start[0], batch))), None

    def step(self, state: TrainState, batch: Any, shared: Frozen) -> tuple[Any, Any]:
        axis, skipping = (
            Axis.bind(self.reducer.axis_name),
            unsent(self.traits, state.opt_state.reducer),
        )
        grads, own, aux = self.gradient(skipping, state, batch, shared)
        reducer, grads, agreed = self.exchange(state.params, state.opt_state.reducer, grads, own)

        def objective(params: Any) -> Any:
            part = self.part_of_objective(state._replace(params=params), batch, shared)
            return jax.tree.map(axis.sum, part)

        after, report = self.apply(state, grads, agreed, objective)
        return (with_reducer(after, reducer), aux), report

    def flush(self, state: TrainState, *_: None) -> tuple[Any, Any]:
        reducer, grads, agreed = self.end_window(state.params, state.opt_state.reducer)
        after, report = self.apply(state, grads, agreed, None)
        return (with_reducer(after, reducer), None), report

    def gradient(
        self, unsent: Collection[str], state: TrainState, batch: Any, shared: Frozen
    ) -> tuple[Any, Own, Any]:
        """The gradient to hand to the reducer, what goes with it, and the auxiliary output."""
        rows = None if self.rows is None else functools.partial(self.rows, batch)
        grads, (loss, model_state, aux), weight, mean = self._differentiate(
            state, batch, shared, rows
        )
        # For a complex parameter, the loss rises along the conjugate of what JAX returns.
        grads = map_by_path(lambda _, x: map_values(jnp.conj, x), without(grads, unsent))
        if weight is None:
            return grads, Own(loss, None, None, model_state), aux
        # The gradient holds the replica's weight already, and the reducer will apply it again.
        # Through collectives even an empty replica has a part in it, so it gets a weight too
        # small to change any sum, and its gradient is enlarged to match.
        slight = jnp.where(weight == 0, mean * _SLIGHT, weight)

        def unweighted(path: str, grad: Any) -> Any:
            return weighted(grad, share(mean, weight if path in self.traits.local else slight))

        return map_by_path(unweighted, grads), Own(loss, weight, slight, model_state), aux

    def part_of_objective(self, state: TrainState, batch: Any, shared: Frozen) -> tuple[Array, Any]:
        """A loss and a dense gradient whose sums over the replicas are the whole batch's."""
        grads, (loss, _, _), weight, mean = self._differentiate(state, batch, shared, None)
        loss = widen(loss) if weight is None else weighted(loss, share(weight, mean))
        count = Axis.bind(self.reducer.axis_name).size
        return loss / count, jax.tree.map(lambda x: widen(x) / count, grads)

    def _differentiate(self, state: TrainState, batch: Any, shared: Frozen, rows: Any) -> Any:
        """The mean of these gradients is the weighted mean loss's, whatever collectives it holds.

        They come with the loss's outputs, this replica's weight, and the mean weight.
        """
        axis = Axis.bind(self.reducer.axis_name)
        scale = None if state.loss_scale is None else state.loss_scale.scale
        seed, weight, mean = 1.0 if scale is None else scale, None, None
        if self.weight_fn is not None:
            weight = _checked_weight(self.weight_fn(batch), state.params)
            mean = axis.sum(weight) / axis.size
            seed = seed * share(weight, mean)
        grads, outputs = differentiate(
            functools.partial(self._loss, state, batch, shared, axis),
            state.params,
            axis,
            seed=seed,
            is_empty=None if weight is None else weight == 0,
            rows=rows,
            frozen=self.traits.frozen,
        )
        if scale is not None:
            grads = map_by_path(lambda _, grad: map_values(lambda x: widen(x) / scale, grad), grads)
        return grads, outputs, weight, mean

    def _loss(self, state: TrainState, batch: Any, shared: Frozen, axis: Axis, params: Any) -> Any:
        """Calls the user's loss, and returns `(loss, changes to the model state, aux)`."""
        keywords, parts = {}, ["loss"]
        if state.key is not None:
            step_key = jax.random.fold_in(state.key, state.step)
            keywords["key"] = jax.random.fold_in(step_key, axis.index())
        if state.model_state is not None:
            keywords["model_state"] = own_copy(state.model_state, axis)
            parts.append("new_model_state")
        if self.has_aux:
            parts.append("aux")
        before, model = by_path(keywords.get("model_state")), combine(params, state.frozen)
        call = functools.partial(self.loss_fn, **keywords)
        outputs = checked_outputs(
            call_with_shared(call, model, batch, shared=shared, axis=axis), parts
        )
        model_state = outputs.get("new_model_state")
        check_returned(model_state, state.model_state)
        return outputs["loss"], changes(model_state, before), outputs.get("aux")

    def exchange(
        self, like: Any, state: ReducerState, grads: Any, own: Own, **split: Any
    ) -> tuple[ReducerState, Any, Agreed]:
        """`like` has the parameters' dtypes, in which unscaled gradients may yet overflow."""
        axis, skips = Axis.bind(self.reducer.axis_name), self.loss_scale is not None
        window = reduce_window(
            self.reducer, grads, state, own.reducer_weight, skip_overflow=skips, like=like, **split
        )
        loss, model_state = average((widen(own.loss), own.model_state), own.weight, axis)
        weight = None if own.weight is None else axis.sum(own.weight)
        agreed = Agreed(*_verdict(window), starts_window(state), loss, weight, model_state)
        return window.state, window.grads, agreed

    def end_window(
        self, like: Any, state: ReducerState, **split: Any
    ) -> tuple[ReducerState, Any, Agreed]:
        skips = self.loss_scale is not None
        held = self.held(like, state)
        window = flush_window(self.reducer, held, state, skip_overflow=skips, like=like, **split)
        return window.state, window.grads, Agreed(*_verdict(window))

    def held(self, params: Any, state: ReducerState) -> Any:
        """A tree like one micro-step's gradient, made from what a window holds."""

        def one_step(path: str, _: Any) -> Any:
            entry: Any = state.accumulated.get(path)
            if not is_rows(entry):
                return entry
            count = entry.indices.shape[0] // self.reducer.accumulation_steps
            return with_parts(entry, indices=entry.indices[:count], values=entry.values[:count])

        return map_by_path(one_step, params)

    def apply(
        self, state: TrainState, grads: Any, agreed: Agreed, objective: Objective | None
    ) -> tuple[TrainState, tuple[Metrics, Array | None]]:
        """The next state but for the reducer's, the metrics, and what `OverflowWatch` wants."""
        counts: Any = True if agreed.counts is None else agreed.counts
        if agreed.loss is not None:
            state = self._after_batch(state, agreed)
        if state.window_start is not None:
            state = state._replace(
                model_state=_where(agreed.skipped, state.window_start, state.model_state)
            )
        value: Any = jnp.zeros(()) if agreed.loss is None else agreed.loss
        if state.window_loss is not None:
            value = state.window_loss.mean.astype(value.dtype)
        offered = {"value": value, "grad": REDUCED, **_loss_functions(objective, value.dtype)}
        extra = {name: offered[name] for name in self.traits.arguments}
        whole, inner = with_zeros(grads, state.params), state.opt_state.inner
        updates, inner = optimize(self.optimizer, counts, whole, inner, state.params, extra)
        scale, outcome = state.loss_scale, None
        if self.loss_scale is not None and state.loss_scale is not None:
            scale = next_scale(self.loss_scale, state.loss_scale, counts, agreed.skipped)
            outcome = OverflowWatch.outcome(state.loss_scale, scale, counts, agreed.skipped)
        with jax.named_scope("optimizer"):
            params = apply_updates(state.params, updates)
        opt_state = state.opt_state._replace(inner=inner)
        state = state._replace(params=params, opt_state=opt_state, loss_scale=scale)
        norm = _norm(without(grads, self.traits.local))
        norm = jnp.where(agreed.skipped & jnp.isfinite(norm), jnp.inf, norm)
        shown_scale = jnp.float32(1) if scale is None else scale.scale
        return state, (Metrics(agreed.loss, None, agreed.skipped, shown_scale, norm), outcome)

    def _after_batch(self, state: TrainState, agreed: Any) -> TrainState:
        """Takes in what a batch changes even where its window goes on."""
        is_usable = ~agreed.skipped
        if self.loss_scale is not None:
            is_usable &= jnp.isfinite(agreed.loss)
        if agreed.weight is not None:
            is_usable &= agreed.weight != 0
        changed, start, so_far = agreed.model_state, state.window_start, state.window_loss
        if self._goes_back:
            start = _where(
                agreed.is_first, state.model_state, state.model_state if start is None else start
            )
        return state._replace(
            model_state=map_by_path(
                lambda path, x: _where(is_usable, changed[path], x) if path in changed else x,
                state.model_state,
            ),
            window_start=start,
            window_loss=None if so_far is None else _with_loss(so_far, agreed),
            step=state.step + 1,
        )


def _verdict(window: Reduction) -> tuple[Array | None, Array]:
    counts = None if window.counts is True else jnp.asarray(window.counts)
    return counts, jnp.asarray(window.overflowed)


def _checked_weight(weight: Any, params: Any) -> Array:
    if jnp.ndim(weight) != 0:
        raise ValueError(
            f"weight must be one number for each replica; got shape {jnp.shape(weight)}. "
            f"Return its sum from weight_fn, such as the number of real examples."
        )
    is_double = any(x.dtype in (jnp.float64, jnp.complex128) for x in jax.tree.leaves(params))
    return jnp.asarray(weight, jnp.float64 if is_double else jnp.float32)


def _loss_functions(objective: Any, dtype: Any) -> dict[str, Any]:
    """The keywords through which line searches, SAM and Sophia evaluate the loss again."""

    def gradient(params: Any) -> Any:
        return jax.tree.map(lambda g, x: g.astype(x.dtype), objective(params)[1], params)

    @jax.custom_jvp
    def value(params: Any) -> Any:
        return objective(params)[0].astype(dtype)

    @value.defjvp
    def along(primals: Any, tangents: Any) -> Any:
        loss, grads = objective(*primals)
        slopes = jax.tree.map(lambda g, t: jnp.sum(g * t).real, grads, *tangents)
        return loss.astype(dtype), jnp.asarray(sum(jax.tree.leaves(slopes)), dtype)

    return {
        "value_fn": lambda params: value(params),
        "obj_fn": lambda params: value(params),
        "grad_fn": lambda params, _: jax.tree.map(jnp.conj, gradient(params)),
    }


def _with_loss(window: WindowLoss, agreed: Any) -> WindowLoss:
    dtype = window.mean.dtype
    added = jnp.asarray(1 if agreed.weight is None else agreed.weight, dtype)
    earlier = jnp.where(agreed.is_first, 0, window.weight)
    total = earlier + added
    mean = weighted(window.mean, share(earlier, total)) + weighted(agreed.loss, share(added, total))
    return WindowLoss(mean.astype(dtype), total)


def _norm(grads: Any) -> Array:
    def squared(x: Any) -> Any:
        if not is_rows(x):
            return jnp.sum((widen(x) * widen(x).conj()).real)
        # Repeated rows are added up first, in the place of their id among the sorted ones.
        places = jnp.searchsorted(jnp.sort(x.indices, stable=False), x.indices)
        places = jnp.where(x.indices == x.dense_shape[0], len(places), places)
        rows = jnp.zeros_like(widen(x.values)).at[places].add(widen(x.values), mode="drop")
        return jnp.vdot(rows, rows, precision="highest").real

    return jnp.sqrt(sum(map(squared, jax.tree.leaves(grads, is_leaf=is_rows)), jnp.float32(0)))


def _where(condition: Array, new: Any, old: Any) -> Any:
    def chosen(new: Array, old: Array) -> Array:
        return jnp.where(condition, new if new.dtype == old.dtype else new.astype(old.dtype), old)

    return jax.tree.map(chosen, new, old)


def _strongly_typed(x: Any) -> Array:
    x = jnp.asarray(x)
    return jnp.asarray(x, x.dtype) if jax.typeof(x).weak_type else x
