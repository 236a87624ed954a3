"""Arrays with a leading replica axis: making them, mapping over them, and reading them back."""

import contextlib
import functools
import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh, NamedSharding, PartitionSpec, Sharding
from numpy.typing import NDArray

from gradreduce import cluster
from gradreduce.core.axis import Axis, AxisName, axis_names
from gradreduce.core.dtypes import is_key
from gradreduce.core.paths import shown
from gradreduce.core.row_tensor import refuse_narrowing
from gradreduce.core.varying import Tree
from gradreduce.training._mesh import (
    Grid,
    Specs,
    check_axes,
    named_in,
    restacked,
    sharding_of,
    split_specs,
    unstacked,
)
from gradreduce.training._partition import map_by_path


def replicate(tree: Tree, devices: Sequence[Any] | None = None) -> Tree:
    """Copies `tree` to each device, along the new leading axis that pmap needs.

    `devices` defaults to all of this process's.

    >>> gr.replicate({"w": np.ones(3)})["w"].shape
    (8, 3)
    """
    devices = jax.local_devices() if devices is None else list(devices)
    sharding = along_devices(devices)
    with within(None):
        copies: Tree = jax.tree.map(lambda x: stacked_copies(x, len(devices), sharding), tree)
    return copies


def unreplicate(tree: Tree) -> Tree:
    """The first replica's part of `tree`, as a copy that donating `tree` leaves intact.

    >>> gr.unreplicate({"w": np.array([[1, 2], [3, 4]])})
    {'w': array([1, 2])}
    """

    def first(path: Any, x: Any) -> Any:
        if not jnp.shape(x):
            raise ValueError(f"{shown(path, 'tree')} is a scalar, so it has no replica axis.")
        if not isinstance(x, Array) or isinstance(x, jax.core.Tracer):
            return x[0]
        shard = min(x.addressable_shards, key=lambda shard: shard.index[0].start or 0).data
        if shard.shape[1:] != x.shape[1:]:
            return x[0]
        return from_host(to_host(shard)[0], x.dtype)

    with within(None):
        part: Tree = jax.tree.map_with_path(first, tree)
    return part


@contextlib.contextmanager
def within(mesh: Any) -> Iterator[None]:
    """Makes `mesh`, or with None no mesh, the context, whether or not JAX is tracing."""
    try:
        is_concrete = mesh is None or isinstance(mesh, Mesh)
        context: Any = jax.set_mesh(mesh) if is_concrete else jax.sharding.use_abstract_mesh(mesh)
    except ValueError:  # JAX is tracing
        context = (
            contextlib.nullcontext()
            if mesh is None
            else jax.sharding.use_abstract_mesh(mesh.abstract_mesh)
        )
    with context:
        yield


def along_devices(devices: Sequence[Any], axis_name: Any = "replica") -> NamedSharding:
    return NamedSharding(Mesh(np.array(devices), (axis_name,)), PartitionSpec(axis_name))


def dtype_of(x: Any) -> Any:
    return x.dtype if isinstance(x, Array) else jnp.result_type(x)


def to_host(x: Any) -> NDArray[Any]:
    """`x` as NumPy holds it: for random keys, their data."""
    dtype = dtype_of(x)
    return np.asarray(jax.random.key_data(x)) if is_key(dtype) else np.asarray(x, dtype)


def from_host(data: Any, dtype: Any) -> Array:
    """Undoes `to_host`. The copy is tied to no device, so any later computation accepts it."""
    return _typed(jnp.array(data), dtype)


def stack_on(
    sharding: Sharding,
    count: int,
    row: Callable[[int], NDArray[Any]],
    like: NDArray[Any],
    dtype: Any,
) -> Array:
    """An array of `count` rows shaped `like`. Each process is asked only for those it holds."""

    def block(index: Any) -> NDArray[Any]:
        # np.stack copies, so donating the result cannot reach memory that the caller owns.
        return np.stack([row(i) for i in range(count)[index[0]]])[(slice(None), *index[1:])]

    return _typed(jax.make_array_from_callback((count, *like.shape), sharding, block), dtype)


def stacked_copies(x: Any, count: int, sharding: Sharding) -> Array:
    """`count` copies of `x`. One that is on a device does not pass through the host."""
    if not isinstance(x, Array):
        data = to_host(x)
        return stack_on(sharding, count, lambda _: data, data, dtype_of(x))
    row = jnp.asarray(_on_one_device(x), x.dtype)[None]
    if isinstance(row, jax.core.Tracer):
        return jnp.broadcast_to(row, (count, *x.shape))
    return _from_each_device(row, (count, *x.shape), sharding)


def _on_one_device(x: Any) -> Any:
    if not isinstance(x, Array) or isinstance(x, jax.core.Tracer) or len(x.devices()) == 1:
        return x
    if x.is_fully_replicated:
        return x.addressable_data(0)
    return jax.device_put(x, min(x.devices(), key=lambda device: device.id))


def _from_each_device(block: Any, shape: tuple[int, ...], sharding: Sharding) -> Array:
    """An array of which each of this process's devices holds `block`. No process is consulted."""
    devices = sharding.addressable_devices_indices_map(shape)  # in order, which keys need
    blocks = [jax.device_put(block, device) for device in devices]
    return jax.make_array_from_single_device_arrays(shape, sharding, blocks)


def from_rank_zero(tree: Any) -> Iterator[Any]:
    """Rank 0's leaves, sent from device to device and one at a time, to need little room."""
    owner = int(cluster.allgather_text(str(jax.process_index()), "TrainStep.init")[0])
    everywhere = Mesh(np.array(jax.devices()), ("device",))
    for x in jax.tree.leaves(tree):
        sharding = sharding_of(x)
        if sharding is None or not named_in(sharding.spec) or x.is_fully_addressable:
            whole = NamedSharding(everywhere, PartitionSpec())
            own = _on_one_device(x) if isinstance(x, Array) else to_host(x)
            sent = _broadcast(whole, owner)(_from_each_device(own, np.shape(x), whole))
            received = sent.addressable_data(0)
            yield (
                received
                if sharding is None or not named_in(sharding.spec)
                else jax.device_put(received, sharding)
            )
        else:
            yield (sent := _broadcast(sharding, owner)(x))
        jax.block_until_ready(sent)


@functools.cache
def _broadcast(sharding: NamedSharding, process: int) -> Any:
    """Along the axes that do not split an array, gives all devices the block of `process`."""
    mesh: Any = sharding.mesh
    names = tuple(name for name in mesh.axis_names if name not in named_in(sharding.spec))
    if not names:
        return lambda x: x
    place = next(
        (i for i, x in np.ndenumerate(mesh.devices) if x.process_index == process),
        (0,) * len(mesh.axis_names),
    )
    at = dict(zip(mesh.axis_names, place, strict=True))
    root = int(np.ravel_multi_index([at[x] for x in names], [mesh.shape[x] for x in names]))
    return _compiled(lambda x: Axis.bind(names).broadcast(x, root), sharding, sharding.spec)


@functools.cache
def _restacked(sharding: NamedSharding, spec: PartitionSpec) -> Any:
    return _compiled(restacked, sharding, spec)


def _compiled(function: Any, sharding: NamedSharding, spec: PartitionSpec) -> Any:
    mesh = sharding.mesh
    mapped = jax.shard_map(
        function, mesh=mesh, in_specs=sharding.spec, out_specs=spec, check_vma=False
    )
    return jax.jit(mapped, out_shardings=NamedSharding(mesh, spec))


def check_batch_leaf(path: str, x: Any) -> None:
    if not hasattr(x, "shape") and not isinstance(x, int | float | complex):
        raise TypeError(
            f"{path} is {type(x).__name__}, but a batch holds only arrays and numbers. Convert it "
            f"or leave it out."
        )
    refuse_narrowing(x, path)


def own_examples(x: Any) -> Any:
    """A batch's leaf on the host: of a global array, the rows that this process holds."""
    if not isinstance(x, Array):
        return np.asarray(x)
    is_own = x.is_fully_addressable or not x.ndim
    data = to_host(x) if is_own else stacked_rows(x)
    return from_host(data, x.dtype) if is_key(x.dtype) else data


def local_rows(x: Any) -> dict[int, NDArray[Any]]:
    """The rows of `x` that this process holds, by their index in `x`."""
    if not isinstance(x, Array) or (x.is_fully_addressable and len(x.devices()) == 1):
        return dict(enumerate(to_host(x)))
    if x.sharding.shard_shape(x.shape)[1:] != x.shape[1:]:
        return dict(enumerate(to_host(x)))
    return {
        (shard.index[0].start or 0) + offset: row
        for shard in x.addressable_shards
        for offset, row in enumerate(to_host(shard.data))
    }


def stacked_rows(x: Array) -> NDArray[Any]:
    return np.stack([row for _, row in sorted(local_rows(x).items())])


def _typed(data: Array, dtype: Any) -> Array:
    keys_or_data: Array = jax.random.wrap_key_data(data, dtype=dtype) if is_key(dtype) else data
    return keys_or_data


class _Pmapped:
    """pmap with nested `in_axes`. It takes flat ones for the leaves' own, if they are as many."""

    def __init__(self, function: Any, axis_name: Any, donated: tuple[int, ...]) -> None:
        def step(state: Any, batch: Any, shared: list[Any]) -> Any:
            return function(state, batch, *shared)

        axes: Any = {"in_axes": (0, 0, [None]), "out_axes": (0, None)}
        self._mapped: Any = jax.pmap(step, axis_name, **axes, donate_argnums=donated)

    def __call__(self, state: Any, batch: Any, shared: Any) -> Any:
        return self._mapped(state, batch, [shared])

    def lower(self, state: Any, batch: Any, shared: Any) -> Any:
        return self._mapped.lower(state, batch, [shared])


class Replicas:
    """Runs one replica's function on all of them, by pmap or by shard_map, and feeds it.

    Both ways hold arrays with a leading replica axis, so their states look alike. Call its methods
    outside any mesh's context.
    """

    def __init__(self, axis_name: AxisName, mesh: Mesh | None) -> None:
        self.names, self.mesh = axis_names(axis_name), mesh
        if mesh is None and len(self.names) > 1:
            raise ValueError(f"pmap has one axis, so reducing over {axis_name} needs mesh=.")
        if mesh is not None:
            check_axes(axis_name, mesh)
        self._copies: dict[int, Array] = {}

    @functools.cached_property
    def grid(self) -> Grid:
        """pmap counts only this process's replicas, and a mesh all."""
        return Grid(self.mesh or Mesh(np.array(jax.local_devices()), self.names), self.names)

    @functools.cached_property
    def sharding(self) -> NamedSharding:
        return NamedSharding(self.grid.mesh, PartitionSpec(self.names))

    @functools.cached_property
    def own_rows(self) -> list[int]:
        indices = self.sharding.addressable_devices_indices_map((self.grid.replicas,)).values()
        return sorted({index[0].start or 0 for index in indices if index})

    @functools.cached_property
    def spans_processes(self) -> bool:
        return cluster.size() > 1 and (self.mesh is None or self.mesh.is_multi_process)

    def map(self, function: Callable[..., tuple[Any, Any]], donates: bool = True) -> Any:
        """Maps `function(state, batch, shared)`, which returns `(per_replica, common)`."""
        donated = (0,) if donates else ()
        if self.mesh is None:
            return _Pmapped(function, self.names[0], donated)

        def on_blocks(state: Any, batch: Any, shared: Any) -> tuple[Any, Any]:
            own, common = function(*unstacked((state, batch)), shared)
            return restacked(own), common

        each, whole = self.sharding.spec, PartitionSpec()
        mapped = self.grid.blockwise(on_blocks, (each, each, whole), (each, whole))
        shardings = self.sharding, NamedSharding(self.mesh, whole)
        return jax.jit(mapped, donate_argnums=donated, out_shardings=shardings)

    def stored(self, x: Any, spec: PartitionSpec | None) -> Array:
        """A copy of `x` for a state: stacked by replica, unless `spec` splits it over them."""
        if spec is None:
            return stacked_copies(x, self.grid.replicas, self.sharding)
        sharding = NamedSharding(self.grid.mesh, spec)
        placed = jax.device_put(x, sharding)
        stored: Array = (
            jnp.copy(placed)
            if self.grid.is_sharded(spec)
            else _restacked(sharding, self.grid.stacked(spec))(placed)
        )
        return stored

    def shared(self, x: Any) -> Any:
        """`x` on the mesh, split as it is if it can be. Copies are kept while `x` lives."""
        sharding, whole = sharding_of(x), NamedSharding(self.grid.mesh, PartitionSpec())
        is_placed = sharding is not None and sharding.mesh == self.mesh
        if is_placed or isinstance(x, jax.core.Tracer | jax.ShapeDtypeStruct):
            return x
        if not isinstance(x, Array):  # which may change between calls
            return _from_each_device(to_host(x), np.shape(x), whole)
        if id(x) not in self._copies:
            if specs := self.kept_specs(x, "A shared argument"):
                self._copies[id(x)] = jax.device_put(x, whole.update(spec=specs[""]))
            else:
                self._copies[id(x)] = _from_each_device(_on_one_device(x), x.shape, whole)
            weakref.finalize(x, self._copies.pop, id(x))
        return self._copies[id(x)]

    def kept_specs(self, tree: Any, name: str) -> Specs:
        """How the leaves of `tree` are split, where the mesh has the axes for it."""
        specs, names = split_specs(tree), () if self.mesh is None else self.mesh.axis_names
        lost = [path for path, spec in specs.items() if not {*named_in(spec)} <= {*names}]
        if lost:
            warnings.warn(
                f"{name}{lost[0]} is split as {specs[lost[0]]}, over axes that this step does not "
                f"have, so every device gets all of it. Give TrainStep its mesh as mesh=.",
                stacklevel=2,
            )
        return {path: spec for path, spec in specs.items() if path not in lost}

    def split(self, batch: Any) -> Any:
        """Cuts each array into equal parts for this process's replicas. Scalars go to all."""
        return map_by_path(self._split, batch, "batch", is_leaf=None)

    def _split(self, path: str, x: Any) -> Any:
        check_batch_leaf(path, x)
        own, rows, sharding = self.own_rows, self.grid.replicas, self.sharding
        is_abstract = isinstance(x, jax.ShapeDtypeStruct)
        if not np.shape(x):
            if is_abstract:
                return jax.ShapeDtypeStruct((rows,), x.dtype, sharding=sharding)
            return stacked_copies(x, rows, sharding)
        is_global = isinstance(x, Array) and (
            x.is_fully_addressable
            if sharding.is_fully_addressable
            else x.sharding.device_set == sharding.device_set
        )
        x = x if is_global or is_abstract else own_examples(x)
        count, parts = x.shape[0], rows if is_global else len(own)
        if not count or count % parts:
            raise ValueError(
                f"{path} has {count} examples, which do not divide among {parts} devices. Use a "
                f"multiple of {parts}, or pad the batch and give TrainStep a weight_fn that counts "
                f"the real examples."
            )
        shape = count // parts, *x.shape[1:]
        if is_abstract:
            return jax.ShapeDtypeStruct((rows, *shape), x.dtype, sharding=sharding)
        if is_global:
            return _restacked(sharding, sharding.spec)(jax.device_put(x, sharding))
        if sharding.is_fully_addressable:
            return jax.device_put(x.reshape(parts, *shape), sharding)
        data = to_host(x.reshape(parts, *shape))
        return stack_on(sharding, rows, lambda i: data[own.index(i)], data[0], dtype_of(x))

    def readable(self, x: Array) -> Array:
        """This process's rows of `x`, in an array that can be indexed and read, as pmap's can."""
        if self.mesh is None or isinstance(x, jax.core.Tracer):
            return x
        if x.is_fully_addressable:
            is_typed = bool(set(self.names) & set(self.mesh.explicit_axes))
            whole: Array = (
                jax.device_put(x, NamedSharding(self.mesh, PartitionSpec())) if is_typed else x
            )
            return whole
        held = {shard.index[0].start or 0: shard for shard in x.addressable_shards}
        shards = [held[row] for row in self.own_rows]
        sharding = along_devices([shard.device for shard in shards])
        shape = len(shards), *x.shape[1:]
        return jax.make_array_from_single_device_arrays(shape, sharding, [s.data for s in shards])
