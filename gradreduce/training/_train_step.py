"""A compiled data-parallel training step."""

import contextlib
import functools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax
import numpy as np
import optax
from jax import Array
from jax.sharding import Mesh

from gradreduce import cluster
from gradreduce.core.axis import Axis, axis_names
from gradreduce.core.checks import refuse_live_modules
from gradreduce.core.row_tensor import refuse_narrowing
from gradreduce.reducer import DistributedGradReducer, keeps_state
from gradreduce.sparse import Rows
from gradreduce.training._agreement import check_agreement, check_same_examples
from gradreduce.training._evaluate import mean_over, sums_of
from gradreduce.training._loss_scale import LossScale, OverflowWatch, as_loss_scale
from gradreduce.training._mesh import Layout, Specs, named_in, sharding_of, split_specs
from gradreduce.training._optimizer import check_parts
from gradreduce.training._partition import (
    Frozen,
    by_path,
    combine,
    freeze,
    map_by_path,
    partition,
    with_arrays_for,
)
from gradreduce.training._replica_step import Metrics, ReplicaStep, TrainState
from gradreduce.training._replicas import (
    Replicas,
    dtype_of,
    from_host,
    from_rank_zero,
    stacked_rows,
    unreplicate,
    within,
)
from gradreduce.training._sharded_step import START, ShardedStep
from gradreduce.training._traits import offered_traits


class _Form(NamedTuple):
    """What about a call's arguments could call for another program."""

    structure: Any
    shapes: tuple[Any, ...]  # of the batch and the shared arguments
    is_shared_split: bool


class TrainStep:
    """A compiled step from a loss function and an optax optimizer, over all devices.

    `state, metrics = step(state, batch, *shared)` splits `batch` over this process's devices, and
    gives `shared`, such as frozen weights, to every replica as it is. The state passed in is
    donated: use the one returned.

    Args:
        loss_fn: `loss_fn(params, batch, *shared)`, the mean loss on a replica's part of the batch.
        optimizer: Any optax transformation.
        reducer: By default, an uncompressed mean over the axis "data".
        has_aux: Whether the loss also returns an auxiliary output, for `metrics.aux`.
        loss_scale: A `FixedLossScale`, a `DynamicLossScale`, a number or "dynamic".
        weight_fn: `weight_fn(batch)` gives a replica's weight, such as its count of real examples.
        rows: `rows(batch)` names tables and their ids, as in `sparse_value_and_grad`.
        mesh: Runs the step on this mesh, keeping the shardings that the parameters come with. By
            default it is the one from `jax.set_mesh` or the parameters', and else pmap is used.
        shard_optimizer: Gives each replica only its share of the optimizer's state.

    >>> step = gr.TrainStep(lambda w, x: jnp.mean((w - x) ** 2), optax.sgd(0.5))
    >>> state, metrics = step(step.init(0.0), np.full(8, 3.0))
    >>> float(metrics.loss), float(metrics.grad_norm), float(step.params(state))
    (9.0, 6.0, 3.0)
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
        shard_optimizer: bool = False,
    ) -> None:
        for name, function in {"loss_fn": loss_fn, "weight_fn": weight_fn, "rows": rows}.items():
            if not callable(function) and (function is not None or name == "loss_fn"):
                raise TypeError(f"{name} must be a function of the batch; got {function!r}.")
        if not isinstance(shard_optimizer, bool | np.bool_):
            raise TypeError(f"shard_optimizer must be True or False; got {shard_optimizer!r}.")
        if reducer is None:
            has_data = mesh is None or "data" in mesh.axis_names
            reducer = DistributedGradReducer("data" if has_data or not mesh else mesh.axis_names)
        self._loss_scale = as_loss_scale(loss_scale)
        check_parts(optimizer, reducer)
        if reducer.ps_parameters is not None:
            raise ValueError(
                "TrainStep has no parameter server, so it cannot honour ps_parameters. Use "
                "allreduce_filter for leaves that stay local, or write the step yourself."
            )
        self._optimizer, self._reducer, self._shards_optimizer = optimizer, reducer, shard_optimizer
        self._with_traits = functools.partial(
            ReplicaStep, loss_fn, optimizer, reducer, has_aux, self._loss_scale, weight_fn, rows
        )
        self._replicas = Replicas(reducer.axis_name, mesh or self._mesh_for(None))
        self._came_on_mesh = False
        self._stages: dict[Any, ReplicaStep] = {}
        self._programs: dict[Any, Any] = {}
        self._agreed: set[Any] = set()
        self._overflows = OverflowWatch()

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
        start = trained, frozen, model_state, key
        if self._replicas.mesh is None:
            self._move_to(self._mesh_for(start))
        placed = (x.mesh for x in map(sharding_of, jax.tree.leaves(trained)) if x is not None)
        self._came_on_mesh = any(mesh == self._replicas.mesh for mesh in placed)
        with within(None):
            program, arguments = self._first_program(start, example_batch)
        with within(self._replicas.mesh):
            state: TrainState = program(*arguments)[0]
        return state

    def __call__(self, state: TrainState, batch: Any, *shared: Any) -> tuple[TrainState, Metrics]:
        """Takes one step, or one micro-step where the reducer accumulates."""
        state, parts, placed, form = self._arguments(state, batch, shared)
        if self._replicas.spans_processes and form not in self._agreed:
            check_agreement(batch, name="batch")
            check_agreement(placed.arrays, name="shared")
            check_same_examples(parts, self._replicas)
            self._agreed.add(form)
        (state, aux), metrics = self._run("step", state, parts, placed, form)
        with within(None):
            return state, metrics._replace(aux=jax.tree.map(self._replicas.readable, aux))

    def flush(self, state: TrainState) -> TrainState:
        """Ends a short window with what it holds, as at the end of an epoch.

        It changes nothing if the window is empty. The state is donated.

        >>> reducer = gr.DistributedGradReducer(accumulation_steps=4)
        >>> step = gr.TrainStep(lambda w, x: w * x.mean(), optax.sgd(1), reducer)
        >>> state, _ = step(step.init(0.0), np.full(8, 3.0))
        >>> float(step.params(state)), float(step.params(step.flush(state)))
        (0.0, -3.0)
        """
        arguments = self._arguments(state, None, ())
        return (
            state if self._reducer.accumulation_steps == 1 else self._run("flush", *arguments)[0][0]
        )

    def evaluate(
        self, state: TrainState, fn: Callable[..., Any], batches: Iterable[Any], *shared: Any
    ) -> Any:
        """The mean of `fn` over the examples in all processes' `batches`, as float64.

        `fn(params, batch, *shared)` gives a pytree of arrays with one row for each example. Batches
        may have any lengths, and processes any number of them. Every process must call this.

        >>> step = gr.TrainStep(lambda w, x: w * x.mean(), optax.sgd(1))
        >>> batches = [np.array([1.0, 2.0, 3.0]), np.array([6.0])]
        >>> float(step.evaluate(step.init(2.0), lambda w, x: w * x, batches))
        6.0
        """
        if not callable(fn):
            raise TypeError(f"fn must be a function of the parameters and a batch; got {fn!r}.")
        if isinstance(batches, dict):
            raise TypeError("batches must be a list or an iterator of batches. Pass [batch].")
        # Functions that are made anew for each call must not pile up.
        stale = [key for key in self._programs if callable(key[0]) and key[0] != fn][:-8]
        for key in stale:
            del self._programs[key]

        is_first = True

        def sums(padded: Any) -> Any:
            nonlocal is_first
            *arguments, form = self._arguments(state, padded, shared)
            if is_first and self._replicas.spans_processes:
                # A process without batches comes here too, with padding.
                check_same_examples(arguments[1], self._replicas)
            is_first = False
            program = self._program(fn, form, *arguments)
            with within(self._replicas.mesh):
                return program(*arguments)[1]

        self._check(state)
        return mean_over(
            sums, batches, len(self._replicas.own_rows), self._replicas.spans_processes
        )

    def lower(self, state: TrainState, batch: Any, *shared: Any) -> Any:
        """The step's lowered program, for its text, cost or memory. Nothing is run or donated.

        >>> step = gr.TrainStep(lambda w, x: w * x.mean(), optax.sgd(1))
        >>> "all_reduce" in step.lower(step.init(0.0), np.ones(8)).as_text()
        True
        """
        *arguments, form = self._arguments(state, batch, shared)
        program = self._program("step", form, *arguments)
        with within(self._replicas.mesh):
            return program.lower(*arguments)

    def params(self, state: TrainState) -> Any:
        """A copy of the parameters, sharded as they were given.

        Leaves that the filter keeps local are stacked by this process's replicas.
        """
        self._check(state)
        trained = self._copy(state, state.params, ".params")
        return combine(trained, self._copy(state, state.frozen, ".frozen"))

    def model_state(self, state: TrainState) -> Any:
        """A copy of the model state, such as batch statistics."""
        self._check(state)
        return self._copy(state, state.model_state, ".model_state")

    def _first_program(self, start: Any, example_batch: Any) -> tuple[Any, Any]:
        """The program that makes the first state, and its arguments."""
        replicas, parts = self._replicas, dict(zip(START, start, strict=True))
        shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(np.shape(x), dtype_of(x)), start)
        specs = {
            prefix + path: spec
            for prefix, part in parts.items()
            for path, spec in replicas.kept_specs(part, prefix[1:]).items()
        }
        leaves: Iterable[Any] = jax.tree.leaves(start)
        if cluster.size() > 1:
            self._check_agreement(shapes, specs)
            leaves = from_rank_zero(start)
        stages, batch = self._stages_for(shapes[0]), None
        if stages.rows is not None:
            batch = replicas.split(example_batch)
            if batch is None and keeps_state(self._reducer, stages.grads_like(shapes[0], None)):
                raise ValueError(
                    "With rows=, the reducer's state depends on the number of ids in a batch. "
                    "Pass example_batch= to init."
                )
        program = replicas.map(stages.init)
        if specs or self._shards_optimizer:
            own = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[1:], x.dtype), batch)
            like = jax.eval_shape(stages.grads_like, shapes[0], own)
            program = ShardedStep.first_state(
                stages, replicas.grid, shapes, specs, like, self._shards_optimizer
            )
        paths = [prefix + path for prefix, part in parts.items() for path in by_path(part)]
        stored = [
            replicas.stored(x, specs.get(path)) for path, x in zip(paths, leaves, strict=True)
        ]
        return program, (jax.tree.unflatten(jax.tree.structure(start), stored), batch, None)

    def _move_to(self, mesh: Mesh | None) -> None:
        if mesh is not None:
            self._replicas, self._programs = Replicas(self._reducer.axis_name, mesh), {}

    def _copy(self, state: TrainState, tree: Any, prefix: str) -> Any:
        stages, layout = self._stages_of(state), state.layout or Layout()
        if layout.specs or self._came_on_mesh:
            if (key := (prefix, jax.tree.structure(state))) not in self._programs:
                step = ShardedStep(stages, self._replicas.grid, layout)
                self._programs[key] = step.copier(tree, prefix)
            with within(self._replicas.mesh):
                tree = self._programs[key](tree)

        def copy(path: str, x: Array) -> Any:
            if path in stages.local:
                return x if path in dict(layout.specs) else from_host(stacked_rows(x), x.dtype)
            return x if layout.specs or self._came_on_mesh else unreplicate(x)

        with within(None):
            return map_by_path(copy, tree, prefix)

    def _mesh_for(self, start: Any) -> Mesh | None:
        """The mesh to use where none was given, if there is one with the reducer's axes."""
        names = axis_names(self._reducer.axis_name)
        split = [x for x in map(sharding_of, jax.tree.leaves(start)) if x and named_in(x.spec)]
        meshes = [x.mesh for x in split]
        with contextlib.suppress(ValueError):  # JAX is tracing
            meshes.append(jax.sharding.get_mesh())
        if self._shards_optimizer and start is not None:
            meshes.append(Mesh(np.array(jax.devices()), names))
        return next(
            (x for x in meshes if isinstance(x, Mesh) and {*names} <= {*x.axis_names}), None
        )

    def _check_agreement(self, shapes: Any, specs: Specs) -> None:
        trained, frozen, model_state, key = shapes
        described = {
            "frozen": frozen.arrays,
            "model_state": model_state,
            "key": key,
            "optimizer": jax.eval_shape(self._optimizer.init, trained),
            "loss_scale": repr(self._loss_scale),
            "shard_optimizer": repr(bool(self._shards_optimizer)),
            "shardings": {path: repr(spec) for path, spec in specs.items()},
        }
        check_agreement(trained, self._reducer, name="params")
        check_agreement(described, name="TrainStep")

    def _stages_for(self, params: Any) -> ReplicaStep:
        if (form := (jax.tree.structure(params), _shapes(params))) not in self._stages:
            axes = dict(self._replicas.grid.mesh.shape)
            with within(None):
                traits = offered_traits(self._optimizer, self._reducer, params, axes)
            self._stages[form] = self._with_traits(traits)
        return self._stages[form]

    def _stages_of(self, state: TrainState) -> ReplicaStep:
        """From this step's optimizer, which need not be the one that the state was made with."""
        sharded = (state.layout or Layout()).sharded

        def one(path: str, x: Array) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct(x.shape[0 if path in sharded else 1 :], x.dtype)

        return self._stages_for(map_by_path(one, state.params, ".params"))

    def _arguments(self, state: TrainState, batch: Any, shared: Any) -> tuple[Any, Any, Any, Any]:
        """The program's three arguments, and their form."""
        self._check(state)
        with within(None):
            for path, x in by_path(shared).items():
                refuse_narrowing(x, f"shared{path}")
            parts, placed = (
                self._replicas.split(batch),
                jax.tree.map(
                    self._replicas.shared, freeze(with_arrays_for(int | float | complex, shared))
                ),
            )
        is_split = self._replicas.mesh is not None and bool(split_specs(placed))
        form = _Form(jax.tree.structure((state, parts, placed)), _shapes((parts, placed)), is_split)
        return state, parts, placed, form

    def _run(self, kind: str, state: TrainState, batch: Any, shared: Frozen, form: _Form) -> Any:
        program = self._program(kind, form, state, batch, shared)
        if self._replicas.grid.mesh.devices.flat[0].platform == "cpu":
            # JAX 0.10 deadlocks when the collectives of many queued steps take all its threads.
            jax.block_until_ready(state.step)
        if self._replicas.spans_processes:
            cluster.count_step(form.shapes)
        with within(self._replicas.mesh):
            results, (metrics, outcome) = program(state, batch, shared)
        if outcome is not None and not isinstance(outcome, jax.core.Tracer):
            self._overflows.note(outcome)
        return results, metrics

    def _program(
        self, kind: Any, form: _Form, state: TrainState, batch: Any, shared: Frozen
    ) -> Any:
        """The compiled "step" or "flush", or the sums of a function to evaluate."""
        if (kind, form) in self._programs:
            return self._programs[kind, form]
        stages, layout, replicas = self._stages_of(state), state.layout or Layout(), self._replicas
        sharded = ShardedStep(stages, replicas.grid, layout)
        if callable(kind):
            sums = functools.partial(sums_of, kind, replicas.names)

            def total(*arguments: Any) -> tuple[None, Any]:
                return None, jax.tree.map(Axis.bind(replicas.names).sum, sums(*arguments))

            program, on_global_arrays = replicas.map(total, donates=False), sharded.summing(sums)
        else:
            program = replicas.map(getattr(stages, kind))
            on_global_arrays = sharded.compiled(kind, state)
        if layout.specs or form.is_shared_split:
            program = on_global_arrays
        elif replicas.mesh is not None:
            try:
                with within(replicas.mesh):
                    program.lower(state, batch, shared)
            except ValueError:
                # shard_map refuses a model's own sharding constraints. Any other error comes again.
                program = on_global_arrays
        self._programs[kind, form] = program
        return program

    def _check(self, state: TrainState) -> None:
        if not isinstance(state, TrainState):
            raise TypeError(f"state must come from step.init(params); got {type(state).__name__}.")
        is_placed = isinstance(state.step, Array) and not isinstance(state.step, jax.core.Tracer)
        if is_placed and state.step.is_deleted():
            raise RuntimeError(
                "This state was donated to an earlier step. Keep the one that the step returns: "
                "state, metrics = step(state, batch)."
            )
        if self._replicas.mesh is None and state.layout is not None and state.layout.specs:
            self._move_to(self._mesh_for(state))  # It comes from another step's init.


def _shapes(tree: Any) -> tuple[Any, ...]:
    return tuple((x.shape, x.dtype) for x in jax.tree.leaves(tree))
