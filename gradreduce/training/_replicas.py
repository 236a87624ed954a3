"""Arrays with a leading replica axis: making them, mapping over them, and reading them back."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh, NamedSharding, PartitionSpec, Sharding
from numpy.typing import NDArray

from gradreduce.core.axis import AxisName, axis_names
from gradreduce.core.dtypes import is_key
from gradreduce.core.paths import shown
from gradreduce.core.varying import Tree


def replicate(tree: Tree, devices: Sequence[Any] | None = None) -> Tree:
    """Copies `tree` to each device, along the new leading axis that pmap needs.

    `devices` defaults to all of this process's.
    """
    devices = jax.local_devices() if devices is None else list(devices)
    sharding = along_devices(devices)
    copies: Tree = jax.tree.map(lambda x: stacked_copies(x, len(devices), sharding), tree)
    return copies


def unreplicate(tree: Tree) -> Tree:
    """The first replica's part of `tree`, as a copy that donating `tree` leaves intact."""

    def first(path: Any, x: Any) -> Any:
        if not jnp.shape(x):
            raise ValueError(f"{shown(path, 'tree')} is a scalar, so it has no replica axis.")
        if not isinstance(x, Array) or isinstance(x, jax.core.Tracer):
            return x[0]
        shard = min(x.addressable_shards, key=lambda shard: shard.index[0].start or 0).data
        if shard.shape[1:] != x.shape[1:]:
            return x[0]
        return from_host(to_host(shard)[0], x.dtype)

    part: Tree = jax.tree.map_with_path(first, tree)
    return part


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
    if isinstance(x, jax.core.Tracer):
        return jnp.broadcast_to(x, (count, *x.shape))
    data = to_host(x)
    return stack_on(sharding, count, lambda _: data, data, dtype_of(x))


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


class Replicas:
    """Both ways hold every array with a leading replica axis, so their states look alike."""

    def __init__(self, axis_name: AxisName, mesh: Mesh | None) -> None:
        self._names, self._mesh = axis_names(axis_name), mesh
        if mesh is None and len(self._names) > 1:
            raise ValueError(f"pmap has one axis, so reducing over {axis_name} needs mesh=.")
        if mesh is not None and not set(self._names) <= set(mesh.axis_names):
            raise ValueError(
                f"The reducer's axis_name is {axis_name!r}, but the mesh's axes are "
                f"{mesh.axis_names}. Give the reducer one or several of those."
            )

    @property
    def sharding(self) -> NamedSharding:
        if self._mesh is None:
            return along_devices(jax.local_devices(), self._names[0])
        return NamedSharding(self._mesh, PartitionSpec(self._names))

    @property
    def rows(self) -> int:
        """The length of the leading axis: pmap counts this process's replicas, a mesh all."""
        if self._mesh is None:
            return jax.local_device_count()
        return math.prod(self._mesh.shape[name] for name in self._names)

    @property
    def own_rows(self) -> list[int]:
        indices = self.sharding.addressable_devices_indices_map((self.rows,)).values()
        return sorted({index[0].start or 0 for index in indices if index})

    def map(self, function: Callable[..., tuple[Any, Any]]) -> Callable[..., tuple[Any, Any]]:
        """Maps a function that returns `(per_replica, shared)`. Its first argument is donated."""
        if self._mesh is None:
            mapped: Any = jax.pmap(function, self._names[0], out_axes=(0, None), donate_argnums=0)
            return mapped  # type: ignore[no-any-return]

        def on_blocks(*args: Any) -> tuple[Any, Any]:
            own, shared = function(*jax.tree.map(lambda x: x[0], args))
            return jax.tree.map(lambda x: jnp.asarray(x)[None], own), shared

        spec = self.sharding.spec
        # Unchecked, as pmap is, so that a loss means the same under both.
        mapped = jax.shard_map(
            on_blocks,
            mesh=self._mesh,
            in_specs=spec,
            out_specs=(spec, PartitionSpec()),
            check_vma=False,
        )
        shardings = self.sharding, NamedSharding(self._mesh, PartitionSpec())
        return jax.jit(mapped, donate_argnums=0, out_shardings=shardings)

    def copies(self, tree: Any) -> Any:
        rows, sharding = self.rows, self.sharding
        return jax.tree.map(lambda x: stacked_copies(x, rows, sharding), tree)

    def split(self, batch: Any) -> Any:
        """Cuts each array into equal parts for this process's replicas. Scalars go to all."""
        own, sharding = self.own_rows, self.sharding

        def place(path: Any, x: Any) -> Any:
            if not hasattr(x, "shape") and not isinstance(x, int | float | complex):
                raise TypeError(
                    f"{shown(path, 'batch')} is {type(x).__name__}, but a batch holds only arrays "
                    f"and numbers. Convert it or leave it out."
                )
            if not np.shape(x):
                return stacked_copies(x, self.rows, sharding)
            if isinstance(x, Array) and not x.is_fully_addressable:
                x = stacked_rows(x)
            x = x if isinstance(x, Array) else np.asarray(x)
            if not len(x) or len(x) % len(own):
                raise ValueError(
                    f"{shown(path, 'batch')} has {len(x)} examples, which do not divide among "
                    f"{len(own)} devices. Use a multiple of {len(own)}, or pad the batch and give "
                    f"TrainStep a weight_fn that counts the real examples."
                )
            parts = x.reshape(len(own), len(x) // len(own), *x.shape[1:])
            if len(own) == self.rows and sharding.is_fully_addressable:
                return jax.device_put(parts, sharding)
            data = to_host(parts)
            return stack_on(sharding, self.rows, lambda i: data[own.index(i)], data[0], dtype_of(x))

        return jax.tree.map_with_path(place, batch)
