"""A training step for a model that is split over a mesh, or an optimizer that is.

Gradients are taken with the model's axes left to JAX, each device exchanges its own block, and the
optimizer runs on global arrays. So a norm or a matrix product in it covers whole leaves.
"""

import dataclasses
import functools
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from gradreduce.training._each_replica import EachReplica
from gradreduce.training._mesh import (
    Grid,
    Layout,
    Shards,
    Specs,
    named_in,
    restacked,
    unstacked,
)
from gradreduce.training._optimizer import unsent
from gradreduce.training._partition import Frozen, by_path, map_by_path, without
from gradreduce.training._replica_step import Agreed, Own, ReplicaStep, TrainState, with_reducer

START = (".params", ".frozen", ".model_state", ".key")  # the parts of a state that init is given
_REDUCER = ".opt_state.reducer"


@dataclass(frozen=True)
class ShardedStep:
    """Its programs take and return what those that `Replicas.map` makes of `ReplicaStep` do."""

    replica: ReplicaStep
    grid: Grid
    layout: Layout

    @classmethod
    def first_state(
        cls,
        replica: ReplicaStep,
        grid: Grid,
        start: Any,
        specs: Specs,
        grads_like: Any,
        shares: bool,
    ) -> Any:
        """The program that makes a state from `start`, which is split as `specs` says.

        With `shares`, the optimizer's state is shared out among the replicas.
        """
        shapes = jax.eval_shape(lambda start: replica.first_state(start, None), start)
        specs = specs | _optimizer_specs(grid, shapes, specs, replica.local, shares)
        specs |= {
            path.replace(".model_state", ".window_start", 1): spec
            for path, spec in specs.items()
            if path.startswith(".model_state") and shapes.window_start is not None
        }
        sharded = frozenset(path for path, spec in specs.items() if grid.is_sharded(spec))
        if clashes := sharded & replica.local:
            raise ValueError(
                f"The reducer keeps {min(clashes)[1:]} local, so each replica needs all of it, but "
                f"it is split over {grid.names}. Split it over other axes only."
            )
        shares = shares and any(path.startswith(".opt_state") for path in sharded)
        layout = dataclasses.replace(
            shapes.layout, specs=tuple(specs.items()), sharded=sharded, shares_optimizer=shares
        )
        shards = cls(replica, grid, layout)._shards(shapes)
        reducer_specs, per_shard, first_reducer = shards.plan_state(grads_like, _REDUCER)
        layout = dataclasses.replace(
            layout, specs=tuple((specs | reducer_specs).items()), per_shard=per_shard
        )
        step, shapes = cls(replica, grid, layout), shapes._replace(layout=layout)

        def first(start: Any) -> TrainState:
            return replica.first_state(start, None)._replace(layout=layout)

        def init(start: Any, *_: None) -> tuple[TrainState]:
            start = [
                step._global(*part, keep_local=False) for part in zip(start, START, strict=True)
            ]
            state = grid.automatic(first, step._specs(shapes, keep_local=False))(start)
            return (with_reducer(step._stored(state, keep_local=False), first_reducer()),)

        shardings = step._shardings(with_reducer(shapes, jax.eval_shape(first_reducer)))
        return jax.jit(init, donate_argnums=0, out_shardings=(shardings,))

    def compiled(self, kind: str, state: TrainState) -> Any:
        each, whole = (NamedSharding(self.grid.mesh, x) for x in (P(self.grid.names), P()))
        shardings = (self._shardings(state), each), whole
        return jax.jit(getattr(self, kind), donate_argnums=0, out_shardings=shardings)

    def summing(self, function: Any) -> Any:
        """The program that adds up `function(state, batch, shared)` over the replicas."""

        def total(state: TrainState, batch: Any, shared: Frozen) -> tuple[None, Any]:
            parts = self._each_replica(
                function, self._global(with_reducer(state, None)), batch, shared
            )
            return None, jax.tree.map(lambda x: x.sum(0), parts)

        return jax.jit(total, out_shardings=NamedSharding(self.grid.mesh, P()))

    def copier(self, tree: Any, prefix: str) -> Any:
        """The program that copies part of a state into global arrays, split as they were given."""
        shardings = jax.tree.map(
            lambda x: NamedSharding(self.grid.mesh, x), self._specs(tree, prefix)
        )
        return jax.jit(
            lambda tree: jax.tree.map(jnp.copy, self._global(tree, prefix)), out_shardings=shardings
        )

    def _shardings(self, state: TrainState) -> Any:
        specs = dict(self.layout.specs)

        def stored(path: str, _: Any) -> NamedSharding:
            is_sharded = path in self.layout.sharded
            return NamedSharding(
                self.grid.mesh, specs[path] if is_sharded else self.grid.stacked(specs.get(path))
            )

        return map_by_path(stored, state, is_leaf=None)

    def step(self, state: TrainState, batch: Any, shared: Frozen) -> tuple[Any, Any]:
        before, state = state.opt_state.reducer, self._global(with_reducer(state, None))
        gradient = functools.partial(self.replica.gradient, unsent(self.replica.traits, before))
        grads, own, aux = self._each_replica(gradient, state, batch, shared)
        shards, within = self._shards(state), self.layout.within(".model_state")
        changed = {path: within.get(path, P()) for path in own.model_state}
        blocks = {path: P(*self.grid.stacked(spec)[1:]) for path, spec in changed.items()}
        each = P(self.grid.names)
        own_specs = Own._make([each, each, each, jax.tree.map(self.grid.stacked, changed)])
        reducer, grads, agreed = shards.exchange(
            functools.partial(self.replica.exchange, _dtypes(state.params)),
            grads,
            before,
            self.layout,
            _REDUCER,
            (grads, own),
            (shards.stacked_specs(grads), own_specs),
            Agreed._make([P(), P(), P(), P(), P(), blocks]),
        )

        def objective(params: Any) -> Any:
            parts = self._each_replica(
                self.replica.part_of_objective, state._replace(params=params), batch, shared
            )
            return jax.tree.map(lambda x: x.sum(0), parts)

        after, report = self._apply(state, grads, agreed, objective)
        return (with_reducer(after, reducer), aux), report

    def flush(self, state: TrainState, *_: None) -> tuple[Any, Any]:
        before, state = state.opt_state.reducer, self._global(with_reducer(state, None))
        like = map_by_path(lambda path, _: before.accumulated.get(path), state.params)
        end = functools.partial(self.replica.end_window, _dtypes(state.params))
        reducer, grads, agreed = self._shards(state).exchange(
            end, like, before, self.layout, _REDUCER, (), (), P()
        )
        after, report = self._apply(state, grads, agreed, None)
        return (with_reducer(after, reducer), None), report

    def _each_replica(self, function: Any, state: TrainState, batch: Any, shared: Frozen) -> Any:
        state = state._replace(opt_state=None, window_start=None)  # type: ignore[arg-type]
        is_local = map_by_path(lambda path, _: path in self.replica.local, state)
        args = state, batch, shared
        return EachReplica(self.grid, function, args, (is_local, True, False))(*args)

    def _apply(self, state: TrainState, grads: Any, agreed: Agreed, objective: Any) -> Any:
        grid, replica, specs = self.grid, self.replica, self._specs(state)
        if objective is not None:
            objective = grid.typed(objective, (specs.params,))
        apply: Any = functools.partial(replica.apply, objective=objective)
        if replica.local or replica.traits.has_collectives:
            mapped = map_by_path(lambda path, _: 0 if path in replica.local else None, state)
            own = map_by_path(lambda path, _: 0 if path in replica.traits.local else None, grads)
            apply = functools.partial(_over_replicas, grid, apply, mapped, own)
        after, report = grid.automatic(apply, (specs, P()))(state, grads, agreed)
        return self._stored(after), report

    def _shards(self, state: TrainState) -> Shards:
        """Where the optimizer's state is shared out, each replica needs only that part."""
        specs, local = self.layout.within(".params"), self.replica.traits.local
        if self.layout.shares_optimizer:
            shapes = {path: x.shape for path, x in by_path(without(state.params, local)).items()}
            specs |= {
                path: self.grid.shared_out(x, specs.get(path, P())) for path, x in shapes.items()
            }
        return Shards(self.grid, self.replica.reducer, specs, local)

    def _specs(self, tree: Any, prefix: str = "", keep_local: bool = True) -> Any:
        """The specs of the global form of `tree`, in which only local leaves are stacked."""
        specs = dict(self.layout.specs)

        def spec(path: str, _: Any) -> P:
            is_stacked = keep_local and path in self.replica.local
            return self.grid.stacked(specs.get(path)) if is_stacked else specs.get(path, P())

        return map_by_path(spec, tree, prefix)

    def _global(self, tree: Any, prefix: str = "", keep_local: bool = True) -> Any:
        return self._converted(tree, prefix, keep_local, to_global=True)

    def _stored(self, tree: Any, keep_local: bool = True) -> Any:
        return self._converted(tree, "", keep_local, to_global=False)

    def _converted(self, tree: Any, prefix: str, keep_local: bool, to_global: bool) -> Any:
        """Drops or adds the replica axis of leaves that are equal along it. Nothing moves."""
        kept = self.layout.sharded | (self.replica.local if keep_local else frozenset())
        leaves = {
            prefix + path: x for path, x in by_path(tree).items() if prefix + path not in kept
        }
        known = dict(self.layout.specs)
        specs = {path: known.get(path, P()) for path in leaves}
        stacked = jax.tree.map(self.grid.stacked, specs)
        how = (unstacked, (stacked,), specs) if to_global else (restacked, (specs,), stacked)
        changed = self.grid.blockwise(*how)(leaves)
        return map_by_path(lambda path, x: changed.get(path, x), tree, prefix)


def _optimizer_specs(
    grid: Grid, state: TrainState, specs: Specs, local: frozenset[str], shares: bool
) -> Specs:
    """A leaf whose path and shape end like a parameter's, as Adam's do, is split like it."""
    params = {path: x.shape for path, x in by_path(state.params).items()}
    stepped = {path.replace(".fast", "", 1): path for path in params} | {
        path: path for path in params
    }
    found, arrays = {}, {}
    for path, x in by_path(state.opt_state.inner).items():
        name, spec, extra = f".opt_state.inner{path}", P(), 0
        ends = [path[i:] for i in range(len(path) + 1) if path[i:] in stepped]
        owner = next(
            (stepped[end] for end in ends if _ends_with(x.shape, params[stepped[end]])), None
        )
        if owner is not None:
            spec, extra = specs.get(f".params{owner}", P()), x.ndim - len(params[owner])
        if (
            name not in local
            and x.ndim
            and (owner is not None or jnp.issubdtype(x.dtype, jnp.inexact))
        ):
            arrays[name] = x
            spec = grid.shared_out(x.shape[extra:], spec) if shares else spec
        if named_in(spec):
            found[name] = P(*[None] * extra, *spec)
    is_possible = any(grid.is_sharded(grid.shared_out(shape, P())) for shape in params.values())
    if shares and arrays and is_possible and not any(map(grid.is_sharded, found.values())):
        name = max(arrays, key=lambda name: arrays[name].size)
        raise ValueError(
            f"shard_optimizer cannot share out this optimizer's state: no dimension of "
            f"state{name}, of shape {arrays[name].shape}, or of any other leaf divides among "
            f"{grid.replicas} replicas. Use an optimizer whose state is shaped like the "
            f"parameters, without optax.flatten, or leave shard_optimizer off."
        )
    return found


def _ends_with(shape: tuple[int, ...], end: tuple[int, ...]) -> bool:
    return shape[len(shape) - len(end) :] == end and bool(end or not shape)


def _over_replicas(
    grid: Grid, apply: Any, mapped: Any, own: Any, state: Any, grads: Any, agreed: Any
) -> Any:
    """Names the replicas' axes for `apply`, and maps it over the leaves that are local."""
    sizes = [grid.mesh.shape[name] for name in grid.names]
    apply = grid.vmap(apply, (mapped, own, None), (mapped, None))

    def reshaped(axes: Any, tree: Any, old: int, new: Any) -> Any:
        def one(axis: Any, node: Any) -> Any:
            return (
                node
                if axis is None
                else jax.tree.map(lambda x: x.reshape(*new, *x.shape[old:]), node)
            )

        return jax.tree.map(one, axes, tree, is_leaf=lambda x: x is None)

    after, report = apply(*reshaped((mapped, own), (state, grads), 1, sizes), agreed)
    return reshaped(mapped, after, len(sizes), [grid.replicas]), report


def _dtypes(params: Any) -> Any:
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct((), x.dtype), params)
