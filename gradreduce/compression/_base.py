"""What the reducer asks of a compressor."""

from abc import ABC
from collections.abc import Hashable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from gradreduce.core.axis import Axis
from gradreduce.core.dtypes import widen
from gradreduce.core.row_tensor import RowTensor
from gradreduce.exchange import Exchange, Sum, gather_rows, own_part

Shape = tuple[int, ...]

TINY = 2.0**-126  # the smallest normal float32


class Leaf(NamedTuple):
    grad: Array  # in float32
    state: Any
    split: int | None = None  # the dimension of which each replica wants only its own part
    limit: float | None = None  # the largest magnitude that the sum may have


class Outcome(NamedTuple):
    """The reducer keeps `state` only if `finite`, which must be equal on all replicas."""

    total: Array
    state: Any = None
    finite: Array | bool = True


class Algorithm(ABC):  # noqa: B024
    """Sums float32 leaves over the replicas. The methods are private to the package.

    A subclass writes `_sum`, or `_sum_leaves` to take several at once or to stop at a part.
    """

    @property
    def _stateful(self) -> bool:
        return False

    @property
    def _has_residual(self) -> bool:
        return self._stateful

    @property
    def _takes_parts(self) -> bool:
        """Whether it can be given any part of a leaf, with that part of the residual."""
        return False

    @property
    def _rounds_each_value(self) -> bool:
        """Whether a leaf may be sent one slice at a time, as no value affects another's code."""
        return False

    @property
    def _remedy_for_delay(self) -> str:
        """What to tell a user whose residual has grown far larger than the gradient."""
        return "Use a compressor with more bits, or none."

    def _applies_to(self, shape: Shape) -> bool:
        """Whether a leaf is worth compressing. Others are summed exactly and have no state."""
        return True

    def _disturbs_zero_rows(self, leaf: Leaf, axis: Axis) -> bool:
        """Whether other values' errors can reach a row of zeros along the leaf's last axis.

        Adam would turn that noise into full steps, so such rows are then masked.
        """
        return False

    def _init_state(self, shape: Shape) -> Any:
        """By default a residual: what was not sent, to be added to the next gradient."""
        return {"residual": jnp.zeros(shape, jnp.float32)}

    def _join_key(self, shape: Shape) -> Hashable | None:
        """Leaves with the same key may be given to `_sum_leaves` together. None goes alone."""
        return None

    def _sum(self, grad: Array, state: Any, axis: Axis) -> Exchange[Outcome]:
        raise NotImplementedError

    def _sum_leaves(self, leaves: list[Leaf], axis: Axis) -> Exchange[list[Outcome]]:
        [leaf] = leaves
        outcome = yield from self._sum(leaf.grad, leaf.state, axis)
        return [outcome._replace(total=own_part(outcome.total, leaf.split, axis))]

    def _gather_rows(self, rows: RowTensor, axis: Axis) -> Exchange[RowTensor]:
        return gather_rows(rows, axis)

    def _sum_table(self, table: Array, axis: Axis) -> Exchange[Array]:
        """Sums a RowTensor that was made dense. It has no state, so most send it as it is."""
        total: Array = yield Sum(widen(table))
        return total


def all_finite(x: Array) -> Array:
    return jnp.all(jnp.isfinite(x))


def parts_of(leaf: Leaf, axis: Axis) -> Array:
    """The gradient as a stack of each replica's part along `leaf.split`."""
    assert leaf.split is not None
    before, after = leaf.grad.shape[: leaf.split], leaf.grad.shape[leaf.split + 1 :]
    length = leaf.grad.shape[leaf.split] // axis.size
    return jnp.moveaxis(leaf.grad.reshape(*before, axis.size, length, *after), leaf.split, 0)
