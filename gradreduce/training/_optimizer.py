"""Reduce, then optimize: the part that `DistributedOptimizer` and `TrainStep` share."""

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from gradreduce.compression._algorithm import all_finite
from gradreduce.core.axis import Axis
from gradreduce.core.row_tensor import cleared, densify, is_rows, map_values
from gradreduce.core.varying import cond_or_idle
from gradreduce.reducer import DistributedGradReducer, ReducerState
from gradreduce.sparse import RowwiseTransformation
from gradreduce.training._probes import refuse_coupling


class OptimizerState(NamedTuple):
    reducer: ReducerState  # differs between replicas
    inner: Any


class Stepped(NamedTuple):
    updates: Any
    state: OptimizerState
    stepped: Array  # whether the inner optimizer ran
    skipped: Array  # whether a window ended and was thrown away


class _DistributedTransformation(optax.GradientTransformationExtraArgs):  # type: ignore[misc]
    """Marks an optimizer that reduces its gradients, so that they are not reduced twice."""


def DistributedOptimizer(
    optimizer: optax.GradientTransformation, reducer: DistributedGradReducer | None = None
) -> optax.GradientTransformationExtraArgs:
    """An optax transformation that reduces gradients, then runs `optimizer` once a window.

    Call its `update` inside the mapped function, on each replica's own gradients. It hands
    `weight=` to the reducer and other keywords to `optimizer`. Until a window ends its updates
    are zeros. RowTensors are made dense, unless `optimizer` is one of the row-wise ones.

    It goes outermost, with clipping, weight decay and `optax.apply_if_finite` inside it. Outside
    it, clipping would see one replica's gradient, and `apply_if_finite` would keep a replica with
    a NaN out of the collective, leaving the others waiting for good.
    """
    core = ReducingOptimizer(optimizer, DistributedGradReducer() if reducer is None else reducer)

    def update(
        grads: Any, state: OptimizerState, params: Any = None, *, weight: Any = None, **extra: Any
    ) -> tuple[Any, OptimizerState]:
        if core.reducer.accumulation_steps > 1:
            grads = densify(grads)  # init saw the parameters, so the buffers are dense
        # Not in init, which does not know the keywords that the optimizer needs.
        refuse_coupling(optimizer, core.reducer, grads, extra)
        keys = _unwrapped_keys(state.reducer, grads)
        result = core.update(grads, _rekeyed(state, keys), params, weight, extra)
        return result.updates, _rekeyed(result.state, {new: old for old, new in keys.items()})

    return _DistributedTransformation(lambda params: core.init(params, params), update)


@dataclass(frozen=True)
class ReducingOptimizer:
    optimizer: Any
    reducer: DistributedGradReducer
    skips_overflow: bool = False

    def __post_init__(self) -> None:
        if not all(callable(getattr(self.optimizer, name, None)) for name in ("init", "update")):
            raise TypeError(
                f"optimizer must be an optax transformation, such as optax.adam(1e-3); "
                f"got {self.optimizer!r}."
            )
        if isinstance(self.optimizer, _DistributedTransformation):
            raise TypeError(
                "This optimizer is already a DistributedOptimizer, so gradients would be reduced "
                "twice. Pass the plain optimizer and the reducer."
            )
        if not isinstance(self.reducer, DistributedGradReducer):
            raise TypeError(f"reducer must be a gr.DistributedGradReducer; got {self.reducer!r}.")

    def init(self, params: Any, grads_like: Any) -> OptimizerState:
        return OptimizerState(self.reducer.init(grads_like), self.optimizer.init(params))

    def update(
        self, grads: Any, state: OptimizerState, params: Any, weight: Any, extra: dict[str, Any]
    ) -> Stepped:
        reduced, reducer_state = self.reducer.update(grads, state.reducer, weight)
        if self.skips_overflow:
            # Unscaled gradients come in float32, and may overflow on the way back.
            reduced = jax.tree.map(_in_dtype_of, reduced, params, is_leaf=is_rows)

        def optimize() -> tuple[Any, Any]:
            is_rowwise = isinstance(self.optimizer, RowwiseTransformation)
            grads = reduced if is_rowwise else densify(reduced)
            arguments = {**extra, "grad": grads} if extra.get("grad") is REDUCED else extra
            inner = optax.with_extra_args_support(self.optimizer)
            updates, inner_state = inner.update(grads, state.inner, params, **arguments)
            return updates, inner_state

        def rest(zeros: tuple[Any, Any]) -> tuple[Any, Any]:
            return jax.tree.map(cleared, zeros[0], is_leaf=is_rows), state.inner

        stepped, skipped = jnp.array(True), jnp.array(False)
        if self.reducer.accumulation_steps > 1:
            stepped = self.reducer.is_boundary(reducer_state)
        if self.skips_overflow:
            skipped = stepped & self._overflowed(reduced)
            stepped &= ~skipped
            keep = functools.partial(jnp.where, skipped)
            reducer_state = reducer_state._replace(
                compressor=jax.tree.map(keep, state.reducer.compressor, reducer_state.compressor)
            )
            # A skipped window is no part of the warm-up. Later ones count, for is_boundary.
            is_warming = state.reducer.windows < self.reducer.warmup_steps
            windows = jnp.where(skipped & is_warming, state.reducer.windows, reducer_state.windows)
            reducer_state = reducer_state._replace(windows=windows)
        always_steps = self.reducer.accumulation_steps == 1 and not self.skips_overflow
        updates, inner = optimize() if always_steps else cond_or_idle(stepped, optimize, rest)
        return Stepped(updates, OptimizerState(reducer_state, inner), stepped, skipped)

    def _overflowed(self, reduced: Any) -> Array:
        # Local leaves differ between replicas, so the verdict must be exchanged.
        finite = jnp.all(jnp.array([all_finite(x) for x in jax.tree.leaves(reduced)]))
        return Axis.bind(self.reducer.axis_name).max((~finite).astype(jnp.int32)) > 0


# As the extra argument `grad`, stands for the reduced gradient.
REDUCED = object()


def _in_dtype_of(grad: Any, param: Array) -> Any:
    return map_values(lambda x: x.astype(param.dtype), grad)


def _unwrapped_keys(state: ReducerState, grads: Any) -> dict[str, str]:
    """`nnx.Optimizer` gives init Variables, whose paths end in `.value`, and update bare arrays."""
    named = jax.tree.leaves_with_path(grads, is_leaf=is_rows)
    paths = {jax.tree_util.keystr(path) for path, _ in named}
    stray = {*state.compressor, *state.accumulated} - paths
    return {f"{path}.value": path for path in paths if f"{path}.value" in stray}


def _rekeyed(state: OptimizerState, keys: dict[str, str]) -> OptimizerState:
    compressor, accumulated = (
        {keys.get(key, key): entry for key, entry in entries.items()}
        for entries in (state.reducer.compressor, state.reducer.accumulated)
    )
    reducer = state.reducer._replace(compressor=compressor, accumulated=accumulated)
    return state._replace(reducer=reducer)
