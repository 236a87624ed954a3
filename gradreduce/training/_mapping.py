"""Runs one replica's function on all of them, by pmap or by shard_map."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from gradreduce.core.axis import AxisName, axis_names
from gradreduce.core.paths import shown
from gradreduce.training._replicas import (
    along_devices,
    dtype_of,
    local_rows,
    stack_on,
    stacked_copies,
    to_host,
)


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
                x = np.stack([row for _, row in sorted(local_rows(x).items())])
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
