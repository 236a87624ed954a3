"""Decides how a `TrainStep`'s state lies on the mesh, and checks a state against that."""

import warnings
from collections.abc import Callable, Collection
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import PartitionSpec as P

from gradreduce.core.axis import axis_names
from gradreduce.core.paths import PyTree, by_path
from gradreduce.reducer import DistributedGradReducer, sent_exactly, treatments
from gradreduce.training._mesh import (
    Layout,
    Names,
    ReplicaMesh,
    Specs,
    Split,
    axes_of,
    named_in,
    without_axes,
)
from gradreduce.training._partition import map_by_path
from gradreduce.training._state import TrainState

_INNER = ".opt_state.inner"


@dataclass(frozen=True)
class StoredState:
    """A layout on a mesh. Its methods take a state, or the part of one at the path `prefix`."""

    grid: ReplicaMesh
    layout: Layout

    def specs(self, tree: PyTree, prefix: str = "") -> PyTree:
        """The spec of each leaf as it is stored, with its replica axis if it has one."""

        def stored(split: Split) -> P:
            return self.grid.stacked(split.spec) if split.is_stacked else split.spec

        return jax.tree.map(stored, self.splits(tree, prefix))

    def splits(self, tree: PyTree, prefix: str = "") -> PyTree:
        specs = dict(self.layout.specs)

        def split(path: str, _: Array) -> Split:
            return Split(specs.get(path, P()), is_stacked=path not in self.layout.sharded)

        return map_by_path(split, tree, prefix, is_leaf=None)

    def shapes(self, tree: PyTree, prefix: str = "") -> PyTree:
        """The shape and dtype of each leaf without its replica axis."""

        def shape(x: Array, split: Split) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct(x.shape[split.is_stacked :], x.dtype)

        return jax.tree.map(shape, tree, self.splits(tree, prefix))

    def without_replica_axis(
        self, tree: PyTree, prefix: str = "", kept: Collection[str] = ()
    ) -> PyTree:
        """Removes the replica axis from all leaves that have one, except from those in `kept`."""
        specs, untouched = dict(self.layout.specs), self.layout.sharded.union(kept)
        leaves = {prefix + path: x for path, x in by_path(tree).items()}
        stacked = {path: x for path, x in leaves.items() if path not in untouched}
        rows = self.grid.first_rows(stacked, {path: specs.get(path, P()) for path in stacked})
        return map_by_path(lambda path, x: rows.get(path, x), tree, prefix, is_leaf=None)

    def replica_axes(self, state: TrainState) -> PyTree:
        """The `out_axes` with which vmap gives a state its replica axis."""
        if not self.layout.sharded:
            return 0
        return map_by_path(lambda path, _: None if path in self.layout.sharded else 0, state)

    def with_replica_axis(self, state: TrainState) -> TrainState:
        """Gives each replica a copy of each leaf that is not sharded."""

        def stacked(path: str, x: Array) -> Array:
            count = () if path in self.layout.sharded else (self.grid.replicas,)
            return jnp.broadcast_to(x, (*count, *x.shape))

        stored: TrainState = map_by_path(stacked, state, is_leaf=None)
        return stored

    def exporter(self, tree: PyTree, prefix: str) -> Callable[[PyTree], PyTree]:
        """The program that copies part of a state into global arrays, split as they were given."""
        specs = dict(self.layout.specs) | dict(self.layout.exported_specs)

        def spec(path: str, _: Array) -> P:
            own = specs.get(path, P())
            return self.grid.stacked(own) if path in self.layout.local else own

        def export(tree: PyTree) -> PyTree:
            return jax.tree.map(
                jnp.copy, self.without_replica_axis(tree, prefix, self.layout.local)
            )

        program: Callable[[PyTree], PyTree] = self.grid.jit(export, map_by_path(spec, tree, prefix))
        return program

    def check(self, state: TrainState) -> None:
        """Refuses a leaf that lacks its replica axis, or has one that it should not have."""
        ranks, rows = dict(self.layout.ranks), self.grid.replicas
        for path, x in by_path(state).items():
            shape, is_stacked = jnp.shape(x), path not in self.layout.sharded
            has_rows = not is_stacked or shape[:1] == (rows,)
            if not has_rows or ranks.get(path, len(shape) - is_stacked) != len(shape) - is_stacked:
                stored = (
                    f"with a leading axis for its {rows} replicas"
                    if is_stacked
                    else "split over the replicas, with no replica axis"
                )
                raise ValueError(
                    f"state{path} has shape {shape}, but this step stores it {stored}. To start "
                    f"from arrays of your own, use step.init(params, opt_state=opt_state), and "
                    f"to change the number of replicas, gr.restore_checkpoint."
                )


def slow_axes(reducer: DistributedGradReducer, params: PyTree) -> Names:
    """The axes that only compressed gradients may cross. Nothing is split over them."""
    sent = {path for path, how in treatments(reducer, params).items() if how is not None}
    if reducer.compress_over is None or sent == sent_exactly(reducer, params):
        return ()
    return axis_names(reducer.compress_over)


def plan_layout(
    grid: ReplicaMesh, state: TrainState, given: Specs, slow: Names, shard_optimizer: bool
) -> Layout:
    """Completes the layout of `state`, which has one replica's shapes and no reducer state.

    `given` says how the arguments of `init` are split, by their paths in the state.
    """
    assert state.layout is not None
    local, fast = state.layout.local, tuple(name for name in grid.names if name not in slow)
    if state.window_start is not None:
        model_state = {x: spec for x, spec in given.items() if x.startswith(".model_state")}
        given = given | {
            x.replace("model_state", "window_start", 1): model_state[x] for x in model_state
        }
    if crossing := [path for path, spec in given.items() if set(named_in(spec)) & set(slow)]:
        warnings.warn(
            f"{crossing[0][1:]} is split over {slow}, where gathering it would send more than "
            f"compression saves. So each position along compress_over keeps a copy of its own. "
            f"Split it over other axes only.",
            stacklevel=4,
        )
    if shard_optimizer and not fast:
        warnings.warn(
            f"shard_optimizer has no effect, because parameters would cross {slow} uncompressed. "
            f"Give the reducer a faster axis too, or split the parameters over one.",
            stacklevel=4,
        )
    exported = given | _optimizer_specs(state, given)
    specs = {path: without_axes(spec, slow) for path, spec in exported.items()}
    shared_out = _shared_out_state(grid, state, specs, fast) if shard_optimizer and fast else {}
    specs = {path: spec for path, spec in (specs | shared_out).items() if named_in(spec)}
    sharded = frozenset(path for path, spec in specs.items() if grid.is_sharded(spec))
    if clashes := sharded & local:
        raise ValueError(
            f"The reducer keeps {min(clashes)[1:]} local, so each replica needs all of it, but "
            f"it is split over {grid.names}. Split it over other axes only."
        )
    # An optimizer may start a leaf of its state as a scalar, and give it a shape later.
    ranks = {path: x.ndim for path, x in by_path(state).items() if x.ndim or _INNER not in path}
    return Layout(
        specs=tuple(specs.items()),
        sharded=sharded,
        local=local,
        unsent=state.layout.unsent,
        shares_optimizer=bool(shared_out.keys() & sharded),
        ranks=tuple(ranks.items()),
        exported_specs=tuple((dict.fromkeys(specs, P()) | exported).items()),
    )


def shared_out(grid: ReplicaMesh, shape: tuple[int, ...], spec: P, axes: Names) -> P:
    """`spec`, also split over those of `axes` that it lacks, if some dimension divides."""
    missing = tuple(name for name in axes if name not in named_in(spec))
    entries = [*spec, *[None] * (len(shape) - len(spec))]
    lengths = grid.shard_shape(shape, spec)
    fitting = [
        dim for dim, length in enumerate(lengths) if length and not length % grid.size(missing)
    ]
    if not missing or not fitting:
        return spec
    # With all of the replicas' axes on one dimension, a reduce-scatter gives each its part.
    dim = max(fitting, key=lambda dim: grid.is_sharded(P(entries[dim])))
    entries[dim] = (*axes_of(entries[dim]), *missing)
    return P(*entries)


def _owners(state: TrainState) -> dict[str, str]:
    """For each leaf of the optimizer's state that belongs to a parameter, that parameter's path.

    Such a leaf's path and shape end as the parameter's do, as Adam's moments' do. This only
    decides where it is stored, so a false match costs traffic and changes no result.
    """
    shapes = {path: x.shape for path, x in by_path(state.params).items()}
    # optax.lookahead keeps state for the fast parameters only.
    endings = {path.replace(".fast", "", 1): path for path in shapes} | {x: x for x in shapes}
    owners: dict[str, str] = {}
    for path, x in by_path(state.opt_state.inner).items():
        for owner in (endings[path[i:]] for i in range(len(path) + 1) if path[i:] in endings):
            shape = shapes[owner]
            if x.shape[x.ndim - len(shape) :] == shape and (shape or not x.shape):
                owners.setdefault(_INNER + path, f".params{owner}")
    return owners


def _optimizer_specs(state: TrainState, specs: Specs) -> Specs:
    leaves = by_path(state)
    return {
        path: P(*[None] * (leaves[path].ndim - leaves[owner].ndim), *specs[owner])
        for path, owner in _owners(state).items()
        if owner in specs
    }


def _shared_out_state(grid: ReplicaMesh, state: TrainState, specs: Specs, axes: Names) -> Specs:
    """The specs of the optimizer's state, where each replica is to hold only its share."""
    assert state.layout is not None
    leaves, owners, found = by_path(state), _owners(state), {}
    for path, x in leaves.items():
        is_float = jnp.issubdtype(x.dtype, jnp.inexact)
        is_shared = path.startswith(_INNER) and path not in state.layout.local
        if is_shared and x.ndim and (path in owners or is_float):
            extra = x.ndim - leaves[owners.get(path, path)].ndim  # such as L-BFGS's history
            spec = shared_out(grid, x.shape[extra:], P(*specs.get(path, P())[extra:]), axes)
            found[path] = P(*[None] * extra, *spec)
    params = (shared_out(grid, x.shape, P(), axes) for x in jax.tree.leaves(state.params))
    if found and any(map(named_in, params)) and not any(map(grid.is_sharded, found.values())):
        path = max(found, key=lambda path: leaves[path].size)
        raise ValueError(
            f"shard_optimizer cannot share out this optimizer's state: no dimension of "
            f"state{path}, of shape {leaves[path].shape}, or of any other leaf divides among "
            f"{grid.size(axes)} replicas. Use an optimizer whose state is shaped like the "
            f"parameters, without optax.flatten, or leave shard_optimizer off."
        )
    return found
