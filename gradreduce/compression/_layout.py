"""Lays leaves out as rows of one width, which is how codecs see them."""

import itertools
import math
from dataclasses import dataclass

import jax.numpy as jnp
from jax import Array

from gradreduce.compression._base import Shape
from gradreduce.core.backend import split, stored_on_cpu

Fold = tuple[int, int, int]  # layers, rows, width

_RUN_LENGTH = 256
_FEWEST_ROWS, _NARROWEST = 8, 4


def squarest(shape: Shape) -> tuple[int, int]:
    """The rows and columns of the squarest matrix into which the axes can be merged."""
    return min(((math.prod(shape[:i]), math.prod(shape[i:])) for i in range(len(shape))), key=sum)


def as_matrices(shape: Shape) -> Fold | None:
    """A stack of layers keeps its matrices, and any other array becomes one. None for vectors."""
    shape = tuple(length for length in shape if length > 1)
    if len(shape) < 2:
        return None
    # The last two axes of a convolution kernel look like a matrix, but a small one.
    if min(shape[-2:]) >= (32 if len(shape) == 3 else 128):
        return math.prod(shape[:-2]), shape[-2], shape[-1]
    rows, width = squarest(shape)
    return (1, rows, width) if rows >= _FEWEST_ROWS and width >= _NARROWEST else None


def as_runs(size: int) -> Fold:
    """Consecutive values, each run a layer of one row. The last run may need padding."""
    width = min(size, _RUN_LENGTH)
    return -(-size // width), 1, width


@dataclass(frozen=True)
class Layout:
    """Leaves as one array of shape (parts, layers, rows, width), joined along the layers.

    Each leaf's first axis is cut into `parts`, one for each replica where they want only their own.
    """

    shapes: tuple[Shape, ...]
    folds: tuple[Fold, ...]  # of one part of each leaf
    parts: int
    padding: str  # a mode of jnp.pad

    @property
    def shape(self) -> Shape:
        return self.parts, sum(fold[0] for fold in self.folds), *self.folds[0][1:]

    def join(self, leaves: list[Array]) -> Array:
        def folded(x: Array, fold: Fold) -> Array:
            if missing := math.prod(fold) - x.size // self.parts:
                x = jnp.pad(x.reshape(self.parts, -1), ((0, 0), (0, missing)), self.padding)
            return x.reshape(self.parts, *fold)

        return jnp.concatenate(list(map(folded, leaves, self.folds)), axis=1)

    def split(self, x: Array) -> list[Array]:
        """Undoes `join`. Given only some of the parts, it returns as much of each leaf."""

        def unfolded(x: Array, shape: Shape) -> Array:
            size = math.prod(shape) // self.parts
            if size < x[0].size:
                x = x.reshape(len(x), -1)[:, :size]
            return x.reshape(shape if len(x) == self.parts else (-1, *shape[1:]))

        pieces = split(x, [fold[0] for fold in self.folds], 1)
        return list(map(unfolded, pieces, self.shapes))

    def sum_by_leaf(self, x: Array) -> Array:
        """The sum for each leaf, given values or a figure for each row in four axes."""
        if len(self.folds) == 1:
            return x.sum().reshape(1)
        return jnp.where(self._members(), x.sum((0, 2, 3)), 0).sum(1)

    def max_by_leaf(self, x: Array) -> Array:
        """Likewise, of values that are not negative."""
        return jnp.where(self._members(), stored_on_cpu(x.max(3)).max((0, 2)), 0).max(1)

    def spread(self, by_leaf: Array) -> Array:
        """A figure for each leaf, shaped to broadcast against the values."""
        if len(self.folds) > 1:
            by_leaf = jnp.where(self._members(), by_leaf[:, None], 0).sum(0)
        return by_leaf.reshape(1, -1, 1, 1)

    def _members(self) -> Array:
        """Whether each leaf holds each layer. A scatter would add in no fixed order on a GPU."""
        edges = jnp.array([0, *itertools.accumulate(fold[0] for fold in self.folds)])[:, None]
        layers = jnp.arange(self.shape[1])
        return (layers >= edges[:-1]) & (layers < edges[1:])
