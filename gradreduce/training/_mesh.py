"""Global arrays on a mesh: how they are split, and the exchange of each shard where it lies."""

import functools
import math
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import AbstractMesh, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from gradreduce.core.axis import AxisName, axis_names
from gradreduce.core.row_tensor import is_rows
from gradreduce.reducer import DistributedGradReducer, ReducerState, ready_order
from gradreduce.training._partition import by_path, map_by_path

Specs = dict[str, P]  # by path; a leaf that is left out is whole on every device


@jax.tree_util.register_static
@dataclass(frozen=True)
class Layout:
    """What is known of a state while tracing. Leaves are named by their paths in the state."""

    specs: tuple[tuple[str, P], ...] = ()  # how leaves are split, after any replica axis
    sharded: frozenset[str] = frozenset()  # split over the replicas, so with no replica axis
    local: frozenset[str] = frozenset()  # parameters and optimizer state that replicas differ in
    per_shard: frozenset[str] = frozenset()  # compressor state with a further axis, for the shards
    unsent: frozenset[str] = frozenset()  # parameters, by their own paths, that the reducer skips
    shares_optimizer: bool = False  # whether each replica steps only its part of each parameter

    def within(self, prefix: str) -> Specs:
        return {path.removeprefix(prefix): x for path, x in self.specs if path.startswith(prefix)}


def axes_of(entry: Any) -> tuple[Hashable, ...]:
    """The mesh axes in one entry of a PartitionSpec."""
    return () if entry is None or entry is P.UNCONSTRAINED else axis_names(entry)


def named_in(spec: Iterable[Any]) -> tuple[Hashable, ...]:
    return tuple(name for entry in spec for name in axes_of(entry))


def less(spec: P, names: Iterable[Hashable]) -> P:
    """`spec` without some axes."""

    def entry(old: Any) -> Any:
        kept = tuple(name for name in axes_of(old) if name not in names)
        return old if kept == axes_of(old) else kept or None

    return P(*map(entry, spec.partitions))


def sharding_of(x: Any) -> NamedSharding | None:
    """How `x` lies on a mesh. While it is traced, only Explicit axes are known."""
    sharding = (
        jax.typeof(x).sharding if isinstance(x, jax.core.Tracer) else getattr(x, "sharding", None)
    )
    return sharding if isinstance(sharding, NamedSharding) and not sharding.mesh.empty else None


def split_specs(tree: Any) -> Specs:
    found = {path: sharding_of(x) for path, x in by_path(tree).items()}
    return {path: x.spec for path, x in found.items() if x is not None and named_in(x.spec)}


def check_axes(axis_name: AxisName, mesh: Mesh | AbstractMesh) -> None:
    if not set(axis_names(axis_name)) <= set(mesh.axis_names):
        raise ValueError(
            f"The reducer's axis_name is {axis_name!r}, but the mesh's axes are "
            f"{mesh.axis_names}. Give the reducer one or several of those."
        )


@dataclass(frozen=True)
class Grid:
    """A mesh, some of whose axes span the replicas. The others are the model's."""

    mesh: Any
    names: tuple[Hashable, ...]

    @property
    def replicas(self) -> int:
        return self.size(self.names)

    @property
    def model_names(self) -> tuple[Hashable, ...]:
        return tuple(name for name in self.mesh.axis_names if name not in self.names)

    def size(self, names: Iterable[Hashable]) -> int:
        return math.prod(self.mesh.shape[name] for name in names)

    def is_sharded(self, spec: P) -> bool:
        return any(name in self.names for name in named_in(spec))

    def stacked(self, spec: P | None = None) -> P:
        """The spec of one array for each replica, split over the model's axes as `spec` is."""
        return P(self.names, *less(spec or P(), self.names))

    def block_shape(self, shape: tuple[int, ...], spec: P) -> tuple[int, ...]:
        parts = [self.size(axes_of(entry)) for entry in spec]
        return tuple(n // part for n, part in zip(shape, parts + [1] * len(shape), strict=False))

    def shared_out(self, shape: tuple[int, ...], spec: P) -> P:
        """`spec`, also split over the replicas along the first dimension that divides."""
        entries = [*spec, *[None] * (len(shape) - len(spec))]
        for dim, length in enumerate(self.block_shape(shape, spec)):
            if length and length % self.replicas == 0 and not self.is_sharded(spec):
                entries[dim] = (*axes_of(entries[dim]), *self.names)
                return P(*entries)
        return spec

    def retyped(self, x: Array, spec: P) -> Array:
        """`x`, split as `spec` says over those axes that are Explicit here."""
        mesh = jax.sharding.get_abstract_mesh()
        if not mesh.explicit_axes:
            return x
        resharded: Array = jax.sharding.reshard(x, less(spec, mesh.auto_axes))
        return resharded

    def constrained(self, x: Array, spec: P) -> Array:
        """`x`, split as `spec` says over axes of either type."""
        mesh = jax.sharding.get_abstract_mesh()
        if mesh.explicit_axes:
            x = self.retyped(x, P(*(axes_of(entry) or None for entry in spec)))
        if mesh.auto_axes:
            x = lax.with_sharding_constraint(x, less(spec, mesh.explicit_axes))
        return x

    def automatic(self, function: Callable[..., Any], out_specs: Any) -> Any:
        """Runs `function` with Explicit axes made Auto, for code that states no shardings."""
        if not self.mesh.explicit_axes:
            return function
        specs = jax.tree.map(lambda spec: less(spec, self.mesh.auto_axes), out_specs)
        return jax.sharding.auto_axes(function, axes=self.mesh.explicit_axes, out_sharding=specs)

    def typed(self, function: Callable[..., Any], in_specs: Any) -> Any:
        """Undoes `automatic` for a function that is called within it."""
        if not self.mesh.explicit_axes:
            return function
        specs = jax.tree.map(lambda spec: less(spec, self.mesh.auto_axes), in_specs)
        return jax.sharding.explicit_axes(function, axes=self.mesh.explicit_axes, in_sharding=specs)

    def vmap(self, function: Callable[..., Any], in_axes: Any, out_axes: Any) -> Any:
        """Maps over one leading dimension for each of the replicas' axes, which must be Auto."""
        for name in reversed(self.names):
            size = self.mesh.shape[name]
            function = jax.vmap(function, in_axes, out_axes, name, size, spmd_axis_name=name)
        return function

    def blockwise(self, function: Callable[..., Any], in_specs: Any, out_specs: Any) -> Any:
        """`shard_map` over all axes. Unchecked, as pmap is, so that code means the same in both."""
        mapped = jax.shard_map(
            function, mesh=self.mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False
        )

        def call(*args: Any) -> Any:
            return mapped(*jax.tree.map(self.retyped, args, jax.tree.broadcast(in_specs, args)))

        return call


def unstacked(tree: Any) -> Any:
    return jax.tree.map(lambda x: x[0], tree)


def restacked(tree: Any) -> Any:
    return jax.tree.map(lambda x: jnp.asarray(x)[None], tree)


@dataclass(frozen=True)
class Shards:
    """Runs a reducer on each device's block of each gradient, so that nothing is gathered."""

    grid: Grid
    reducer: DistributedGradReducer
    specs: Specs  # how the reduced gradients are wanted
    local: frozenset[str] = frozenset()

    def incoming(self, path: str, grad: Any) -> P:
        """How a replica's own gradient is split. Rows are whole."""
        return P() if is_rows(grad) else less(self.specs.get(path, P()), self.grid.names)

    def scattered(self, path: str, grad: Any) -> int | None:
        """The dimension that is split over all replicas, for which a reduce-scatter is enough."""
        spec = P() if is_rows(grad) else self.specs.get(path, P())
        dims = (dim for dim, entry in enumerate(spec) if {*self.grid.names} <= {*axes_of(entry)})
        return next(dims, None)

    def outgoing(self, path: str, grad: Any) -> P:
        entries, dim = list(self.incoming(path, grad)), self.scattered(path, grad)
        if dim is not None:
            entries[dim] = (*axes_of(entries[dim]), *self.grid.names)
        return self.grid.stacked(P(*entries)) if path in self.local else P(*entries)

    def options(self, like: Any) -> dict[str, Any]:
        """The keywords of `reduce_window` that describe the split."""
        dims = {path: self.scattered(path, x) for path, x in by_path(like, is_rows).items()}
        scatter = {path: dim for path, dim in dims.items() if dim is not None}
        return {"scatter": scatter, "shard_axes": self.grid.model_names}

    def plan_state(self, like: Any, prefix: str) -> tuple[Specs, frozenset[str], Callable[[], Any]]:
        """How the reducer's state is split, its per-shard leaves, and a function that makes it.

        An entry shaped like its block, as a residual is, is split like its parameter. Any other
        entry of a split parameter gets an axis with one element for each shard.
        """

        def block(path: str, x: Any) -> Any:
            if is_rows(x):
                return x
            return jax.ShapeDtypeStruct(
                self.grid.block_shape(x.shape, self.incoming(path, x)), x.dtype
            )

        blocks = map_by_path(block, like)
        shapes, leaves = jax.eval_shape(self.reducer.init, blocks), by_path(blocks, is_rows)
        specs, per_shard = {}, set()
        for path, x in jax.tree.leaves_with_path(shapes):
            key = getattr(path[1], "key", None) if len(path) > 1 else None
            if key in leaves and named_in(spec := self.incoming(key, leaves[key])):
                name = prefix + jax.tree_util.keystr(path)
                specs[name] = spec if x.shape == leaves[key].shape else P(named_in(spec))
                per_shard |= set() if x.shape == leaves[key].shape else {name}

        def own() -> Any:
            return _boxed(self.reducer.init(blocks), per_shard, prefix)

        make = self.grid.blockwise(own, (), self._state_specs(shapes, specs, prefix))
        return specs, frozenset(per_shard), make

    def exchange(
        self,
        function: Callable[..., tuple[ReducerState, Any, Any]],
        like: Any,
        state: ReducerState,
        layout: Layout,
        prefix: str,
        stacked: tuple[Any, ...],
        stacked_specs: tuple[Any, ...],
        result_specs: Any,
    ) -> tuple[ReducerState, Any, Any]:
        """Maps `function(state, *stacked, **options)`, which gives `(state, grads, common)`.

        `like` is the stacked gradients, or has their structure. `state` is at `prefix` in `layout`.
        """
        options = {**self.options(like), "order": ready_order(like)}

        def on_blocks(state: ReducerState, *stacked: Any) -> Any:
            own = _leafwise(
                lambda path, x: x[0, 0] if path in layout.per_shard else x[0], state, prefix
            )
            own, grads, common = function(own, *unstacked(stacked), **options)
            grads = map_by_path(lambda path, x: restacked(x) if path in self.local else x, grads)
            return _boxed(own, layout.per_shard, prefix), grads, common

        state_specs = self._state_specs(state, dict(layout.specs), prefix)
        out_specs = state_specs, map_by_path(self.outgoing, like), result_specs
        mapped = self.grid.blockwise(on_blocks, (state_specs, *stacked_specs), out_specs)
        result: tuple[ReducerState, Any, Any] = mapped(state, *stacked)
        return result

    def stacked_specs(self, like: Any) -> Any:
        return map_by_path(lambda path, x: self.grid.stacked(self.incoming(path, x)), like)

    def _state_specs(self, state: Any, specs: Specs, prefix: str) -> Any:
        return _leafwise(lambda path, _: self.grid.stacked(specs.get(path)), state, prefix)


def _boxed(state: Any, per_shard: Any, prefix: str) -> Any:
    return _leafwise(lambda path, x: x[None, None] if path in per_shard else x[None], state, prefix)


_leafwise = functools.partial(map_by_path, is_leaf=None)
