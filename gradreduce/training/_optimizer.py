"""Reduce, then optimize: the part that `DistributedOptimizer` and `TrainStep` share."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import optax

from gradreduce.core.placement import Held, Placement, declare
from gradreduce.core.row_tensor import cleared, densify, is_rows
from gradreduce.core.varying import cond_or_idle
from gradreduce.reducer import DistributedGradReducer, ReducerState, Reduction, reduce_window
from gradreduce.sparse import RowwiseTransformation
from gradreduce.training._dependence import local_state


class OptimizerState(NamedTuple):
    reducer: ReducerState  # differs between replicas
    inner: Any


@declare.register
def _declare(state: OptimizerState) -> OptimizerState:
    # In a step of the user's own, nothing promises that the replicas' inner states are equal.
    inner = jax.tree.map(lambda _: Placement(Held.PER_REPLICA), state.inner)
    return OptimizerState(declare(state.reducer), inner)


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
        local_state(optimizer, core.reducer, grads, **extra)
        return core.update(grads, state, params, weight, extra)[:2]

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
    ) -> tuple[Any, OptimizerState, Reduction]:
        # Unscaled gradients come in float32, and may overflow on the way back.
        skipping = {"skip_overflow": True, "like": params} if self.skips_overflow else {}
        window = reduce_window(self.reducer, grads, state.reducer, weight, **skipping)

        def optimize() -> Any:
            is_rowwise = isinstance(self.optimizer, RowwiseTransformation)
            grads = window.grads if is_rowwise else densify(window.grads)
            arguments = {**extra, "grad": grads} if extra.get("grad") is REDUCED else extra
            inner = optax.with_extra_args_support(self.optimizer)
            return tuple(inner.update(grads, state.inner, params, **arguments))

        def rest(zeros: Any) -> Any:
            return jax.tree.map(cleared, zeros[0], is_leaf=is_rows), state.inner

        counts = window.counts
        updates, inner = optimize() if counts is True else cond_or_idle(counts, optimize, rest)
        return updates, OptimizerState(window.state, inner), window


# As the extra argument `grad`, stands for the reduced gradient.
REDUCED = object()
