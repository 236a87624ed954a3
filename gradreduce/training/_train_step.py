"""A compiled data-parallel training step."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import optax
from jax import Array
from jax.sharding import Mesh

from gradreduce import cluster
from gradreduce.core.checks import refuse_live_modules
from gradreduce.reducer import DistributedGradReducer, keeps_state
from gradreduce.sparse import Rows
from gradreduce.training._agreement import check_agreement
from gradreduce.training._dependence import local_keys
from gradreduce.training._loss_scale import LossScale, as_loss_scale
from gradreduce.training._optimizer import ReducingOptimizer
from gradreduce.training._partition import combine, partition
from gradreduce.training._replica_step import Metrics, ReplicaStep, TrainState
from gradreduce.training._replicas import (
    Replicas,
    dtype_of,
    from_host,
    stacked_rows,
    to_host,
    unreplicate,
)


class TrainStep:
    """A compiled step from a loss function and an optax optimizer, over all devices.

    `state, metrics = step(state, batch)` splits `batch` over this process's devices. The state
    passed in is donated: use the one returned.

    Args:
        loss_fn: `loss_fn(params, batch)`, the mean loss on one replica's part of the batch.
        optimizer: Any optax transformation.
        reducer: By default, an uncompressed mean over the axis "data".
        has_aux: Whether the loss also returns an auxiliary output, for `metrics.aux`.
        loss_scale: A `FixedLossScale`, a `DynamicLossScale`, a number or "dynamic".
        weight_fn: `weight_fn(batch)` gives a replica's weight, such as its count of real examples.
        rows: `rows(batch)` names tables and their ids, as in `sparse_value_and_grad`.
        mesh: Runs the step by `shard_map` on this mesh instead of by pmap.
    """

    def __init__(
        self,
        loss_fn: Callable[..., Any],
        optimizer: optax.GradientTransformation,
        reducer: DistributedGradReducer | None = None,
        *,
        has_aux: bool = False,
        loss_scale: LossScale | float | str | None = None,
        weight_fn: Callable[[Any], Any] | None = None,
        rows: Rows | None = None,
        mesh: Mesh | None = None,
    ) -> None:
        for name, function in {"loss_fn": loss_fn, "weight_fn": weight_fn, "rows": rows}.items():
            if not callable(function) and (function is not None or name == "loss_fn"):
                raise TypeError(f"{name} must be a function of the batch; got {function!r}.")
        if getattr(loss_fn, "_reduces_gradients", False):
            raise TypeError(
                "loss_fn came from reducer.wrap, so gradients would be reduced twice. Pass the "
                "plain loss and the reducer."
            )
        if reducer is None:
            has_data = mesh is None or "data" in mesh.axis_names
            reducer = DistributedGradReducer("data" if has_data or not mesh else mesh.axis_names)
        scale = as_loss_scale(loss_scale)
        core = ReducingOptimizer(optimizer, reducer, skips_overflow=scale is not None)
        if reducer.ps_parameters is not None:
            raise ValueError(
                "TrainStep has no parameter server, so it cannot honour ps_parameters. Use "
                "allreduce_filter for leaves that stay local, or write the step yourself."
            )
        self._reducer = reducer
        self._replica_step = ReplicaStep(loss_fn, core, has_aux, scale, weight_fn, rows)
        self._replicas = Replicas(reducer.axis_name, mesh)
        self._step = self._replicas.map(self._replica_step)
        self._agreed_batches: set[Any] = set()

    def init(
        self,
        params: Any,
        *,
        key: Array | None = None,
        model_state: Any = None,
        example_batch: Any = None,
    ) -> TrainState:
        """The first state. In a job of several processes, all start from rank 0's arguments.

        Args:
            params: A pytree. Its float arrays are trained, and other leaves are carried along.
            key: If given, the loss gets `key=`, fresh for each step and replica.
            model_state: If given, the loss gets `model_state=` and returns
                `(loss, new_model_state)`, with `aux` third. It is averaged over the replicas.
            example_batch: Needed with `rows` where the reducer keeps state, to size it.
        """
        refuse_live_modules(params, "params")
        refuse_live_modules(model_state, "model_state")
        trained, frozen = partition(params)
        if not jax.tree.leaves(trained):
            raise ValueError("params holds no float array, so there is nothing to train.")
        optimizer = self._replica_step.optimizer.optimizer
        start = trained, frozen, model_state, key
        if cluster.size() > 1:
            described = {
                "frozen": frozen.arrays,
                "model_state": model_state,
                "key": key,
                "optimizer": jax.eval_shape(optimizer.init, trained),
                "loss_scale": repr(self._replica_step.loss_scale),
            }
            check_agreement(trained, self._reducer, name="params")
            check_agreement(described, name="TrainStep")
            start = _from_rank_zero(start)
        batch = None
        if self._replica_step.rows is not None:
            if example_batch is None and keeps_state(self._reducer, trained):
                raise ValueError(
                    "With rows=, the reducer's state depends on the number of ids in a batch. "
                    "Pass example_batch= to init."
                )
            batch = self._replicas.split(example_batch)
        init = self._replicas.map(self._replica_step.init)
        state: TrainState = init(self._replicas.copies(start), batch)[0]
        return state

    def __call__(self, state: TrainState, batch: Any) -> tuple[TrainState, Metrics]:
        """Takes one step, or one micro-step where the reducer accumulates."""
        self._check(state)
        parts = self._replicas.split(batch)
        if cluster.size() > 1:
            leaves, structure = jax.tree.flatten(parts)
            signature = structure, tuple((x.shape, x.dtype) for x in leaves)
            if signature not in self._agreed_batches:
                check_agreement(batch, name="batch")
                self._agreed_batches.add(signature)
        if self._replicas.sharding.mesh.devices.flat[0].platform == "cpu":
            # JAX 0.10 deadlocks when the collectives of many queued steps take all its threads.
            jax.block_until_ready(state.step)
        (state, aux), metrics = self._step(state, parts)
        return state, metrics._replace(aux=aux)

    def params(self, state: TrainState) -> Any:
        """A copy of the parameters. Leaves that the filter keeps local are stacked by replica."""
        self._check(state)
        like = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[1:], x.dtype), state.params)
        local = local_keys(self._reducer, like)

        def copy(path: Any, x: Array) -> Any:
            is_local = jax.tree_util.keystr(path) in local
            return from_host(stacked_rows(x), x.dtype) if is_local else unreplicate(x)

        return combine(jax.tree.map_with_path(copy, state.params), unreplicate(state.frozen))

    def model_state(self, state: TrainState) -> Any:
        """A copy of the model state, such as batch statistics."""
        self._check(state)
        return unreplicate(state.model_state)

    @staticmethod
    def _check(state: TrainState) -> None:
        if not isinstance(state, TrainState):
            raise TypeError(f"state must come from step.init(params); got {type(state).__name__}.")
        if isinstance(state.step, np.ndarray | jax.core.Tracer) or not state.step.is_deleted():
            return
        raise RuntimeError(
            "This state was donated to an earlier step. Keep the one that the step returns: "
            "state, metrics = step(state, batch)."
        )


def _from_rank_zero(tree: Any) -> Any:
    leaves, structure = jax.tree.flatten(tree)
    received = cluster.broadcast_arrays([to_host(x) for x in leaves])
    return jax.tree.unflatten(structure, map(from_host, received, map(dtype_of, leaves)))
