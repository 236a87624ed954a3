"""The axis along which the replicas lie, and the basic collectives over it.

A replica is one position along a named axis of `jax.pmap`, `jax.shard_map` or `jax.vmap`. `Axis`
wraps the collectives of `jax.lax` so that they act alike under all three and over several names. It
also handles the types of a "checked" `shard_map`, which `varying.py` explains.
"""

import enum
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from gradreduce.core.compilation_cache import disable_cache_if_unsafe
from gradreduce.core.dtypes import from_bits, to_bits
from gradreduce.core.varying import Tree, vary_over, varying_axes

AxisName = Hashable | tuple[Hashable, ...]


class Replicas(enum.Enum):
    """`Replicas.ONE` is the `axis_name` with which the package asks for a single replica.

    An empty tuple or None cannot serve, because from a user those are refused as mistakes.
    """

    ONE = "no axis"


def axis_names(axis_name: AxisName) -> tuple[Hashable, ...]:
    """Checks an `axis_name`, which is one name or several, and returns its names as a tuple."""
    if axis_name is Replicas.ONE:
        return ()
    names = tuple(axis_name) if isinstance(axis_name, tuple | list) else (axis_name,)
    if not names or None in names or len(set(names)) < len(names):
        raise ValueError(
            f"axis_name must be a name or a tuple of distinct names, such as 'data'; "
            f"got {axis_name!r}."
        )
    return names


def some_axes(argument: str, given: AxisName, names: tuple[Hashable, ...]) -> tuple[Hashable, ...]:
    """Returns the axes in `given` as a tuple, checking that they are among the reducer's `names`.

    `argument` is the name of the option that holds them, for the error.
    """
    chosen = tuple(given) if isinstance(given, tuple | list) else (given,)
    if not chosen or len(set(chosen) & set(names)) != len(chosen):
        raise ValueError(
            f"{argument} must name one or several of the reducer's axes {names}; got {given!r}."
        )
    return chosen


@dataclass(frozen=True)
class Axis:
    """One or several mapped axes, treated as a single axis of replicas in row-major order.

    Attributes:
        names: The mapped axes. With none, there is one replica.
        size: The number of replicas.
        checked: Those of `names` that belong to a `shard_map` with `check_vma=True`.
    """

    names: tuple[Hashable, ...]
    size: int
    checked: frozenset[Hashable]

    @classmethod
    def find(cls, axis_name: AxisName) -> "Axis | None":
        """The axis of that name, or None outside a function that is mapped over it."""
        names = axis_names(axis_name)
        try:
            size = lax.axis_size(names)
        except NameError:
            return None
        # Every program with a collective of ours is traced through here, even without `gr.init()`.
        disable_cache_if_unsafe()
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

    @classmethod
    def over(cls, names: tuple[Hashable, ...]) -> "Axis":
        """Like `bind`, but `names` may be empty, which gives an axis of one replica."""
        return cls.bind(names or Replicas.ONE)

    @property
    def spans_devices(self) -> bool:
        """False under vmap, where all replicas lie on one device."""
        return not set(self.names).isdisjoint(jax.sharding.get_abstract_mesh().manual_axes)

    def index(self) -> Array:
        return lax.axis_index(self.names)

    def vary(self, x: Any) -> Any:
        """Marks `x` as differing between the replicas. Only checked shard_map takes notice."""
        return vary_over(x, self.checked)

    def is_replicated(self, x: Any) -> bool:
        """Whether checked shard_map knows `x` to be equal along some part of this axis."""
        return not self.checked <= varying_axes(x)

    def agree(self, x: Array) -> Array:
        """Returns a scalar that is already equal on all replicas, typed as replicated.

        If checked shard_map has it as varying, that takes a collective.
        """
        return self.max(x) if self.checked & varying_axes(x) else x

    def sum(self, x: Array) -> Array:
        total: Array = lax.psum(self.vary(x), self.names) if self.names else x
        return total

    def max(self, x: Array) -> Array:
        """The largest value over the replicas. NaNs are ignored, so replace them first."""
        largest: Array = lax.pmax(self.vary(x), self.names) if self.names else x
        return largest

    def gather(self, x: Array) -> Array:
        """Every replica's `x`, stacked along a new first axis."""

        def stack(x: Array) -> Array:
            shape = x.shape
            # vmap cannot gather over two names at once.
            for name in reversed(self.names):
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
        """The `x` of replica `root`, bit for bit. The other replicas add integer zeros to it."""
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


def _moved_as_bits(move: Callable[[Array], Array], x: Array) -> Array:
    """Runs the collective `move` on the bits of `x`, so that no backend converts its dtype."""
    return from_bits(move(to_bits(x)), x.dtype)


def per_replica(params: Tree, axis_name: AxisName) -> Tree:
    """Makes `jax.grad` with respect to `params` give each replica its own gradient.

    Under `shard_map` with `check_vma=True`, JAX sums the gradient of a replicated value by
    itself. Call this first and differentiate with respect to the result. Under pmap, vmap and
    unchecked `shard_map` it returns `params` as they are.

    Example:
        >>> def own_gradient(x):
        ...     return jax.grad(lambda w: w * x)(gr.per_replica(jnp.ones(()), "data"))
        >>> jax.vmap(own_gradient, axis_name="data")(jnp.array([1.0, 3.0])).tolist()
        [1.0, 3.0]
    """
    axis = Axis.bind(axis_name)
    if not axis.checked:
        return params
    marked: Tree = jax.tree.map(lambda x: axis.vary(x) if isinstance(x, Array) else x, params)
    return marked
