"""Sums exactly over a fast axis, and compresses only over a slow one."""

import math

import jax.numpy as jnp
from jax import Array, lax

from gradreduce.compression._base import Algorithm, Leaf, Outcome
from gradreduce.compression._guarantees import sum_compressed
from gradreduce.core.axis import Axis
from gradreduce.exchange import Exchange, Gather, Max, Sum, SumScatter, in_parts, over, own_part


def sum_in_two_levels(
    algorithm: Algorithm, leaves: list[Leaf], axis: Axis, slow: Axis
) -> Exchange[list[Outcome]]:
    """Each device sends its part of its host's mean, so that thresholds keep their meaning."""
    fast = Axis.bind(tuple(name for name in axis.names if name not in slow.names))
    cuts = [_Cut(leaf, axis, fast) for leaf in leaves]
    has_residual = algorithm._takes_parts and algorithm._has_residual

    def addends(leaf: Leaf, cut: _Cut) -> list[Array]:
        # Added before the cut, a residual is sent wherever it lies, as it must be after a resize.
        if not has_residual:
            return [leaf.grad]
        # Idle rows are known by the gradient alone, so where they are masked it travels apart.
        if algorithm._disturbs_zero_rows(Leaf(cut.parts(leaf.grad)[0], None, leaf.split), slow):
            return [leaf.grad, leaf.state["residual"]]
        return [leaf.grad + leaf.state["residual"]]

    def host_mean(leaf: Leaf, grad: Array, residual: Array | None = None) -> Leaf:
        residual = jnp.zeros_like(grad) if residual is None else residual / fast.size
        return Leaf(grad / fast.size, {"residual": residual}, leaf.split)

    if algorithm._takes_parts:
        parts = [list(map(cut.parts, addends(x, cut))) for x, cut in zip(leaves, cuts, strict=True)]
        sums = yield SumScatter(parts, fast)
        inner = [host_mean(leaf, *own) for leaf, own in zip(leaves, sums, strict=True)]
    else:
        sums = yield Sum([leaf.grad for leaf in leaves], fast)
        inner = [Leaf(x / fast.size, leaf.state) for x, leaf in zip(sums, leaves, strict=True)]
    limits = (leaf.limit and leaf.limit / fast.size for leaf in leaves)
    inner = [leaf._replace(limit=limit) for leaf, limit in zip(inner, limits, strict=True)]
    outcomes = yield from over(slow, sum_compressed(algorithm, inner, slow))

    totals, states = [], []
    for leaf, cut, (total, state, _) in zip(leaves, cuts, outcomes, strict=True):
        if not algorithm._takes_parts:
            total = own_part(cut.parts(total)[fast.index()], leaf.split, slow)
        if has_residual:
            is_own = (jnp.arange(fast.size) == fast.index()).reshape(-1, *[1] * total.ndim)
            state = {"residual": cut.whole(jnp.where(is_own, state["residual"] * fast.size, 0))}
        totals.append(total * fast.size)
        states.append(state)
    spoilt = (~jnp.stack([jnp.asarray(x.finite) for x in outcomes])).astype(jnp.int32)
    if leaves[0].split is None:
        spoilt, gathered = yield Max(spoilt, fast), Gather(totals, fast)
        totals = [cut.whole(x) for cut, x in zip(cuts, gathered, strict=True)]
    else:
        spoilt = yield Max(spoilt, fast)
    return list(map(Outcome, totals, states, spoilt == 0))


class _Cut:
    """Cuts a leaf into a part for each device of a host, and joins such parts again."""

    def __init__(self, leaf: Leaf, axis: Axis, fast: Axis) -> None:
        self._shape, self._count = leaf.grad.shape, fast.size
        lengths = self._shape or (1,)
        even = [i for i, length in enumerate(lengths) if length % fast.size == 0]
        self._dimension = (even or [lengths.index(max(lengths))])[0]
        self._sizes, self._order = [fast.size], [0]
        if leaf.split is not None:
            # A replica's own part lies where all its indices say, so the fast ones go first.
            self._dimension, self._sizes = leaf.split, [lax.axis_size(x) for x in axis.names]
            self._order = sorted(
                range(len(axis.names)), key=lambda i: axis.names[i] not in fast.names
            )

    def parts(self, x: Array) -> Array:
        x = in_parts(jnp.moveaxis(jnp.atleast_1d(x), self._dimension, 0), math.prod(self._sizes))
        grid = jnp.moveaxis(x.reshape(*self._sizes, *x.shape[1:]), self._order, self._places)
        return jnp.moveaxis(grid.reshape(self._count, -1, *x.shape[2:]), 1, self._dimension + 1)

    def whole(self, parts: Array) -> Array:
        x = jnp.moveaxis(parts, self._dimension + 1, 1)
        grid = x.reshape(*(self._sizes[i] for i in self._order), -1, *x.shape[2:])
        x = jnp.moveaxis(grid, self._places, self._order).reshape(-1, *x.shape[2:])
        length = (self._shape or (1,))[self._dimension]
        return jnp.moveaxis(x[:length], 0, self._dimension).reshape(self._shape)

    @property
    def _places(self) -> list[int]:
        return sorted(self._order)
