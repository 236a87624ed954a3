"""The replica axis: its size, varying types, and collectives that move exact bytes."""

from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import NamedSharding, PartitionSpec

AxisName = Hashable | tuple[Hashable, ...]
Tree = TypeVar("Tree")


def axis_names(axis_name: AxisName) -> tuple[Hashable, ...]:
    """One name or several, as a tuple."""
    names = tuple(axis_name) if isinstance(axis_name, tuple | list) else (axis_name,)
    if not names or None in names or len(set(names)) < len(names):
        raise ValueError(
            f"axis_name must be a name or a tuple of distinct names, such as 'data'; "
            f"got {axis_name!r}."
        )
    return names


def varying_axes(x: Any) -> frozenset[Hashable]:
    """The axes over which checked shard_map believes that `x` differs. Empty elsewhere."""
    return frozenset(jax.typeof(x).manual_axis_type.varying)


def vary_over(x: Any, names: Iterable[Hashable]) -> Any:
    """Marks `x` as differing over `names`, which must be axes of a checked shard_map."""
    missing = tuple(sorted(set(names) - varying_axes(x), key=str))
    return lax.pcast(x, missing, to="varying") if missing else x


def explicit_sharding(x: Any) -> NamedSharding | None:
    """How the type of `x` splits it over a mesh's Explicit axes, or None if it does not."""
    sharding = jax.typeof(x).sharding if isinstance(x, Array) else getattr(x, "sharding", None)
    if not isinstance(sharding, NamedSharding):
        return None
    is_split = sharding.mesh.explicit_axes and any(part is not None for part in sharding.spec)
    return sharding if is_split else None


def sharded_like(x: Array, like: Any) -> Array:
    """`x`, split over Explicit axes as `like` is. With None for `like`, whole on each device."""
    wanted, own = explicit_sharding(like), explicit_sharding(x)
    if wanted is None and own is not None:
        wanted = NamedSharding(own.mesh, PartitionSpec())
    return x if wanted is None else jax.sharding.reshard(x, wanted)


@dataclass(frozen=True)
class Axis:
    """The replicas that one or several mapped axes span, in row-major order."""

    names: tuple[Hashable, ...]
    size: int
    checked: frozenset[Hashable]  # the names for which shard_map tracks varying types

    @classmethod
    def find(cls, axis_name: AxisName) -> "Axis | None":
        """The axis of that name, or None outside a function that is mapped over it."""
        names = axis_names(axis_name)
        try:
            size = lax.axis_size(names)
        except NameError:
            return None
        checked = frozenset(name for name in names if varying_axes(lax.axis_index(name)))
        return cls(names, size, checked)

    @classmethod
    def bind(cls, axis_name: AxisName) -> "Axis":
        """The axis of that name, which must be mapped."""
        axis = cls.find(axis_name)
        if axis is not None:
            return axis
        mapped = jax.sharding.get_abstract_mesh().manual_axes
        found = f"The mapped axes here are {mapped}. " if mapped else ""
        raise ValueError(
            f"No mapped axis is named {axis_name!r}. {found}Make this call inside jax.pmap, "
            f"jax.shard_map or jax.vmap, and give both the same axis_name."
        )

    def index(self) -> Array:
        return lax.axis_index(self.names)

    def vary(self, x: Any) -> Any:
        return vary_over(x, self.checked)

    def is_replicated(self, x: Any) -> bool:
        """Whether checked shard_map knows `x` to be equal along some part of this axis."""
        return not self.checked <= varying_axes(x)

    def agree(self, x: Array) -> Array:
        """Retypes a scalar that is equal on all replicas so that shard_map knows it."""
        return self.max(x) if self.checked & varying_axes(x) else x

    def sum(self, x: Array) -> Array:
        total: Array = lax.psum(self.vary(x), self.names)
        return total

    def max(self, x: Array) -> Array:
        """The largest value. NaNs are dropped, so replace them first."""
        largest: Array = lax.pmax(self.vary(x), self.names)
        return largest

    def gather(self, x: Array) -> Array:
        """Every replica's `x`, stacked along a new first axis."""

        def stack(x: Array) -> Array:
            shape = x.shape
            for name in reversed(self.names):  # vmap cannot gather over two names at once
                to = "invarying" if name in self.checked else "varying"
                x = lax.all_gather(x, name, to=to)
            return x.reshape(self.size, *shape)

        return _moved_as_bits(stack, self.vary(x))

    def all_to_all(self, x: Array, split_axis: int = 0, concat_axis: int = 0) -> Array:
        """Sends the i-th part of `x` to replica i, and joins the parts received."""
        return _moved_as_bits(
            lambda x: lax.all_to_all(x, self.names, split_axis, concat_axis, tiled=True),
            self.vary(x),
        )

    def broadcast(self, x: Array, root: int) -> Array:
        """The root's `x`, bit for bit."""
        if jnp.iscomplexobj(x):
            return lax.complex(self.broadcast(x.real, root), self.broadcast(x.imag, root))
        bits = to_bits(x)
        return from_bits(self.sum(jnp.where(self.index() == root, bits, 0)), x.dtype)

    def sum_scatter(self, x: Array) -> Array:
        """This replica's part, along the first axis, of the sum."""
        x = self.vary(x)
        for name in self.names:
            x = lax.psum_scatter(x, name, tiled=True)
        return x


def is_key(dtype: Any) -> bool:
    return jnp.issubdtype(dtype, jax.dtypes.prng_key)


def to_bits(x: Array) -> Array:
    """`x` as unsigned integers. Gloo would widen bfloat16 and float8 on the way."""
    if is_key(x.dtype):
        return jax.random.key_data(x)
    if jnp.iscomplexobj(x) or jax.dtypes.itemsize_bits(x.dtype) < 8:
        return x
    if x.dtype == bool:
        return x.astype(jnp.uint8)
    return lax.bitcast_convert_type(x, jnp.dtype(f"uint{8 * x.dtype.itemsize}"))


def from_bits(bits: Array, dtype: Any) -> Array:
    """Undoes `to_bits`."""
    if is_key(dtype):
        keys: Array = jax.random.wrap_key_data(bits, dtype=dtype)
        return keys
    if dtype in (bool, bits.dtype):
        return bits.astype(dtype)
    return lax.bitcast_convert_type(bits, dtype)


def _moved_as_bits(move: Callable[[Array], Array], x: Array) -> Array:
    return from_bits(move(to_bits(x)), x.dtype)


def cond_or_idle(
    condition: Array | bool, work: Callable[[], Tree], idle: Callable[[Tree], Tree]
) -> Tree:
    """`lax.cond` whose idle branch takes its types, varying ones included, from the other.

    `idle` is given zeros shaped like the result of `work`.
    """
    traced_once = jax.jit(work)
    types = traced_once.eval_shape()

    def typed_like(x: Any, like: Any) -> Any:
        x = sharded_like(x if x.dtype == like.dtype else x.astype(like.dtype), like)
        return vary_over(x, like.manual_axis_type.varying if like.manual_axis_type else ())

    def rest() -> Any:
        zeros = jax.tree.map(lambda like: jnp.zeros(like.shape, like.dtype), types)
        return jax.tree.map(typed_like, jax.tree.map(jnp.asarray, idle(zeros)), types)

    result: Tree = lax.cond(condition, traced_once, rest)
    return result


def per_replica(params: Tree, axis_name: AxisName) -> Tree:
    """Makes `jax.grad` with respect to `params` give each replica its own gradient.

    Under `shard_map` with `check_vma=True`, JAX sums the gradient of a replicated value by
    itself. Call this first and differentiate with respect to the result. Under pmap, vmap and
    unchecked `shard_map` it returns `params` as they are.
    """
    axis = Axis.bind(axis_name)
    if not axis.checked:
        return params
    marked: Tree = jax.tree.map(lambda x: axis.vary(x) if isinstance(x, Array) else x, params)
    return marked
