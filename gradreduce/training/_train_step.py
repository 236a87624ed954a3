"""A compiled data-parallel training step."""

import dataclasses
import functools
import operator
from collections.abc import Callable, Hashable, Iterable
from typing import Any, NamedTuple

import jax
import numpy as np
import optax
from jax import Array
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from gradreduce import cluster
from gradreduce.core.axis import axis_names
from gradreduce.core.checks import refuse_live_modules
from gradreduce.core.paths import PyTree, by_path
from gradreduce.core.placement import note_as_sharded
from gradreduce.reducer import DistributedGradReducer
from gradreduce.sparse import Rows
from gradreduce.training._agreement import check_agreement, check_same_examples
from gradreduce.training._evaluate import batch_sums, mean_over
from gradreduce.training._feeding import Feeder, find_mesh
from gradreduce.training._first_state import Start, first_state
from gradreduce.training._layout import StoredState, slow_axes
from gradreduce.training._loss_scale import LossScale, OverflowWatch, as_loss_scale
from gradreduce.training._mesh import Layout, Names, Split, mesh_context, sharding_of
from gradreduce.training._optimizer import check_parts
from gradreduce.training._partition import Frozen, combine, map_by_path, partition
from gradreduce.training._replica_step import Loss, Step
from gradreduce.training._replicas import from_host, stacked_rows, unreplicate
from gradreduce.training._state import Metrics, TrainState
from gradreduce.training._traits import offered_traits
from gradreduce.training._update import Update


class _Plan(NamedTuple):
    """What a step works out once for each kind of state."""

    step: Step
    shardings: list[NamedSharding]  # of the state's leaves, as the user holds them
    sharded: list[int]  # the positions of the leaves that have no replica axis
    slow_axes: Names
    programs: dict[Hashable, Any]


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
            default it is the parameters' or the one from `jax.set_mesh`, or else all devices.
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
        self._loss = Loss(loss_fn, has_aux, weight_fn, rows)
        self._optimizer, self._reducer, self._shard_optimizer = optimizer, reducer, shard_optimizer
        self._names = axis_names(reducer.axis_name)
        self._feeder = Feeder(self._names, mesh or find_mesh(self._names, None))
        self._came_on_mesh = False
        self._updates: dict[Hashable, Update] = {}
        self._plans: dict[Hashable, _Plan] = {}
        self._agreed: set[Hashable] = set()
        self._overflows = OverflowWatch()

    def init(
        self,
        params: PyTree,
        *,
        key: Array | None = None,
        model_state: PyTree = None,
        example_batch: PyTree = None,
        opt_state: optax.OptState = None,
    ) -> TrainState:
        """The first state. In a job of several processes, all start from rank 0's arguments.

        Args:
            params: A pytree. Its float arrays are trained, and other leaves are carried along.
            key: If given, the loss gets `key=`, fresh for each step and replica.
            model_state: If given, the loss gets `model_state=` and returns
                `(loss, new_model_state)`, with `aux` third. It is averaged over the replicas.
            example_batch: Needed with `rows` where the reducer keeps state, to size it.
            opt_state: The optimizer's state to go on from, in the shapes that its own `init`
                gives. By default the optimizer starts afresh.
        """
        refuse_live_modules(params, "params")
        refuse_live_modules(model_state, "model_state")
        trained, frozen = partition(params)
        if not jax.tree.leaves(trained):
            raise ValueError("params holds no float array, so there is nothing to train.")
        start = Start(trained, frozen, model_state, key, opt_state)
        if self._feeder.mesh is None:
            mesh = find_mesh(self._names, start)
            if mesh is None and self._shard_optimizer and len(self._names) == 1:
                mesh = Mesh(np.array(jax.devices()), self._names)
            self._move_to(mesh)
        placed = (x.mesh for x in map(sharding_of, jax.tree.leaves(trained)) if x is not None)
        self._came_on_mesh = any(mesh == self._feeder.mesh for mesh in placed)
        state = first_state(
            self._feeder,
            self._loss,
            self._update_for(trained),
            self._reducer,
            start,
            example_batch,
            bool(self._shard_optimizer),
        )
        return self._noted(state, self._plan(state))

    def __call__(
        self, state: TrainState, batch: PyTree, *shared: PyTree
    ) -> tuple[TrainState, Metrics]:
        """Takes one step, or one micro-step where the reducer accumulates."""
        plan = self._plan(state)
        parts, placed = self._feeder.split(batch), self._feeder.shared(shared, plan.slow_axes)
        if self._feeder.spans_processes:
            if (form := _form((parts, placed))) not in self._agreed:
                check_agreement(batch, name="batch")
                check_agreement(placed.arrays, name="shared")
                check_same_examples(parts, self._feeder.grid)
                self._agreed.add(form)
        return self._advance(plan, Step.__call__, state, parts, placed)

    def flush(self, state: TrainState) -> TrainState:
        """Ends a short window with what it holds, as at the end of an epoch.

        It changes nothing if the window is empty. The state is donated.

        >>> reducer = gr.DistributedGradReducer(accumulation_steps=4)
        >>> step = gr.TrainStep(lambda w, x: w * x.mean(), optax.sgd(1), reducer)
        >>> state, _ = step(step.init(0.0), np.full(8, 3.0))
        >>> float(step.params(state)), float(step.params(step.flush(state)))
        (0.0, -3.0)
        """
        plan = self._plan(state)
        if self._reducer.accumulation_steps == 1:
            return state
        return self._advance(plan, Step.flush, state, None, None)[0]

    def evaluate(
        self,
        state: TrainState,
        fn: Callable[..., PyTree],
        batches: Iterable[PyTree],
        *shared: PyTree,
    ) -> PyTree:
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
        plan, feeder, is_first = self._plan(state), self._feeder, True
        # The programs of functions that are made anew for each call must not pile up.
        kept = (Step.__call__, Step.flush, fn)
        for key in [key for key in plan.programs if key[0] not in kept][:-8]:
            del plan.programs[key]

        def sums(padded: PyTree) -> PyTree:
            nonlocal is_first
            parts = feeder.split(padded)
            if is_first and feeder.spans_processes:
                # A process without batches comes here too, with padding.
                check_same_examples(parts, feeder.grid)
            is_first = False
            program, args = self._program(
                plan, fn, state, parts, feeder.shared(shared, plan.slow_axes)
            )
            with mesh_context(feeder.job.mesh):
                return program(*args)

        return mean_over(sums, batches, len(feeder.own_rows), feeder.spans_processes)

    def lower(self, state: TrainState, batch: PyTree, *shared: PyTree) -> jax.stages.Lowered:
        """The step's lowered program, for its text, cost or memory. Nothing is run or donated.

        >>> step = gr.TrainStep(lambda w, x: w * x.mean(), optax.sgd(1))
        >>> "all_reduce" in step.lower(step.init(0.0), np.ones(8)).as_text()
        True
        """
        plan = self._plan(state)
        parts, placed = self._feeder.split(batch), self._feeder.shared(shared, plan.slow_axes)
        program, args = self._program(plan, Step.__call__, state, parts, placed)
        with mesh_context(self._feeder.job.mesh):
            lowered: jax.stages.Lowered = program.lower(*args)
        return lowered

    def params(self, state: TrainState) -> PyTree:
        """A copy of the parameters, sharded as they were given.

        Leaves that the filter keeps local are stacked by this process's replicas.
        """
        return combine(self._export(state, "params"), self._export(state, "frozen"))

    def model_state(self, state: TrainState) -> PyTree:
        """A copy of the model state, such as batch statistics."""
        return self._export(state, "model_state")

    def opt_state(self, state: TrainState) -> optax.OptState:
        """A copy of the optimizer's state, in the shapes that plain optax gives it.

        Each leaf is sharded as its parameter was given, and local ones are stacked as in `params`.

        >>> step = gr.TrainStep(lambda w, x: w * x.mean(), optax.sgd(1, momentum=0.9))
        >>> state, _ = step(step.init(0.0), np.full(8, 3.0))
        >>> float(step.opt_state(state)[0].trace)
        3.0
        """
        return self._export(state, "opt_state.inner")

    def _move_to(self, mesh: Mesh | None) -> None:
        if mesh is not None:
            self._feeder, self._plans = Feeder(self._names, mesh), {}

    def _update_for(self, params: PyTree) -> Update:
        if (form := _form(params)) not in self._updates:
            with mesh_context(None):
                axes = dict(self._feeder.job.mesh.shape)
                traits = offered_traits(self._optimizer, self._reducer, params, axes)
            accumulates = self._reducer.accumulation_steps > 1
            self._updates[form] = Update(self._optimizer, traits, self._loss_scale, accumulates)
        return self._updates[form]

    def _plan(self, state: TrainState) -> _Plan:
        """Checks a state, which another step with another optimizer may have made."""
        if not isinstance(state, TrainState):
            raise TypeError(f"state must come from step.init(params); got {type(state).__name__}.")
        is_placed = isinstance(state.step, Array) and not isinstance(state.step, jax.core.Tracer)
        if is_placed and state.step.is_deleted():
            raise RuntimeError(
                "This state was donated to an earlier step. Keep the one that the step returns: "
                "state, metrics = step(state, batch)."
            )
        if (plan := self._plans.get(form := _form(state))) is not None:
            return plan
        layout = state.layout or Layout()
        if self._feeder.mesh is None and layout.specs:
            self._move_to(find_mesh(self._names, state))
        held = StoredState(self._feeder.grid, layout)
        held.check(state)
        params = held.shapes(state.params, ".params")
        update = self._update_for(params)
        stored = StoredState(self._feeder.job, dataclasses.replace(layout, local=update.local))
        self._plans[form] = _Plan(
            Step(self._loss, self._reducer, update, stored),
            list(map(held.grid.sharding, jax.tree.leaves(held.specs(state)))),
            [i for i, path in enumerate(by_path(state)) if path in layout.sharded],
            slow_axes(self._reducer, params),
            {},
        )
        return self._plans[form]

    def _program(
        self,
        plan: _Plan,
        function: Callable[..., Any],
        state: TrainState,
        batch: PyTree,
        shared: Frozen | None,
    ) -> tuple[Any, PyTree]:
        """The compiled form of a method of `Step` or of a function to evaluate, and its arguments."""
        splits = jax.tree.map(Split.of_batch, batch), jax.tree.map(Split.of, shared)
        flat, structure = jax.tree.flatten(splits)
        if (key := (function, structure, *flat)) not in plan.programs:
            stored, grid = plan.step.stored, plan.step.stored.grid
            if donates := function in (Step.__call__, Step.flush):
                each = P(grid.names)
                specs = stored.specs(state) if stored.layout.specs else each, each, P()
                run = functools.partial(function, plan.step, splits)
            else:
                specs, run = P(), functools.partial(batch_sums, function, stored, splits)
            plan.programs[key] = grid.jit(run, specs, donates)
        return plan.programs[key], self._feeder.to_job((self._placed(state, plan), batch, shared))

    def _placed(self, state: TrainState, plan: _Plan) -> TrainState:
        """Moves any leaf that the user has put into the state to where the others are."""
        leaves, structure = jax.tree.flatten(state)
        if [getattr(x, "sharding", None) for x in leaves] == plan.shardings:
            return state

        def placed(x: Any, sharding: NamedSharding) -> Any:
            if isinstance(x, jax.ShapeDtypeStruct):
                return x.update(sharding=sharding)
            return x if isinstance(x, jax.core.Tracer) else jax.device_put(x, sharding)

        moved: TrainState = jax.tree.unflatten(structure, map(placed, leaves, plan.shardings))
        return moved

    def _advance(
        self,
        plan: _Plan,
        method: Callable[..., Any],
        state: TrainState,
        batch: PyTree,
        shared: Frozen | None,
    ) -> tuple[TrainState, Metrics]:
        feeder = self._feeder
        program, args = self._program(plan, method, state, batch, shared)
        if feeder.job.mesh.devices.flat[0].platform == "cpu":
            # JAX 0.10 deadlocks when the collectives of many queued steps take all its threads.
            jax.block_until_ready(state.step)
        if feeder.spans_processes:
            cluster.count_step(_form((batch, shared))[1])
        with mesh_context(feeder.job.mesh):
            state, aux, (metrics, outcome) = feeder.from_job(program(*args))
        if outcome is not None and not isinstance(outcome, jax.core.Tracer):
            self._overflows.note(outcome)
        return self._noted(state, plan), metrics._replace(aux=feeder.readable(aux))

    def _noted(self, state: TrainState, plan: _Plan) -> TrainState:
        leaves = jax.tree.leaves(state) if plan.sharded else []
        for position in plan.sharded:
            note_as_sharded(leaves[position])
        return state

    def _export(self, state: TrainState, field: str) -> PyTree:
        """A copy of one part of the state, without the replica axis."""
        plan, prefix = self._plan(state), f".{field}"
        stored, tree = plan.step.stored, operator.attrgetter(field)(state)
        layout = stored.layout
        stays_on_mesh = bool(layout.specs) or self._came_on_mesh
        if stays_on_mesh:
            if (field,) not in plan.programs:
                plan.programs[field,] = stored.exporter(tree, prefix)
            with mesh_context(stored.grid.mesh):
                tree = plan.programs[field,](operator.attrgetter(field)(self._placed(state, plan)))

        def copy(path: str, x: Array) -> Array:
            if path in layout.local and path not in dict(layout.specs):
                return from_host(stacked_rows(x), x.dtype)
            return x if stays_on_mesh else unreplicate(x)

        with mesh_context(None):
            return map_by_path(copy, tree, prefix)


def _form(tree: PyTree) -> tuple[Hashable, Hashable]:
    """The structure of `tree` and its leaves' shapes and dtypes, which decide what is compiled."""
    leaves, structure = jax.tree.flatten(tree)
    return structure, tuple((getattr(x, "shape", ()), getattr(x, "dtype", None)) for x in leaves)
