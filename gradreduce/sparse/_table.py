"""The stand-in that takes an embedding table's place while a loss is differentiated."""

import dataclasses
import functools
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
from jax import Array

from gradreduce.core.dtypes import summing_dtype
from gradreduce.core.row_tensor import RowTensor, SomeRows, distinct_ids

_UNTOUCHED = 3.0


@functools.partial(
    jax.tree_util.register_dataclass,
    data_fields=["ids", "rows", "witness"],
    meta_fields=["shape", "name"],
)
@dataclasses.dataclass(frozen=True, eq=False)
class SparseTable(SomeRows):
    """The rows of a table that one batch uses.

    It is a pytree so that it can be passed to jit, scan and remat. Code that walks the parameter
    tree, such as weight decay, would thus see some rows and take them for the table. It sees
    `witness` too: once that has changed or has a gradient, the table's gradient is made NaN.
    """

    ids: Array  # distinct and in order, then padding
    rows: Array
    witness: Array
    shape: tuple[int, ...]
    name: str

    @classmethod
    def of(cls, table: Array, ids: Array, name: str) -> "SparseTable":
        count = table.shape[0]
        ids = distinct_ids(jnp.append(valid_ids(ids, count), count), count)[: max(ids.size, 1)]
        # Failed lookups poison the first row, which therefore must not be padding.
        ids = jnp.where((jnp.arange(len(ids)) == 0) & (ids == count), 0, ids)
        rows = jnp.take(table, ids, axis=0, mode="clip")
        return cls(ids, rows, jnp.full_like(rows, _UNTOUCHED, shape=()), table.shape, name)

    @property
    def dtype(self) -> Any:
        return self.rows.dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def astype(self, dtype: Any) -> "SparseTable":
        return dataclasses.replace(self, rows=self.rows.astype(dtype))

    def lookup(self, ids: Array) -> Array:
        if not jnp.issubdtype(self.ids.dtype, jnp.integer):
            self._refuse_dense_use()
        ids = valid_ids(ids, self.shape[0])
        slots = jnp.searchsorted(self.ids, ids)
        found = (jnp.take(self.ids, slots, mode="clip") == ids) & (ids < self.shape[0])
        return take_or_poison(self.rows, slots, found & (self.witness == _UNTOUCHED))

    def gradient(self, of_rows: Array, of_witness: Array) -> RowTensor:
        return RowTensor(self.ids, jnp.where(of_witness == 0, of_rows, jnp.nan), self.shape)

    def _refuse_dense_use(self, *_: Any, **__: Any) -> NoReturn:
        raise TypeError(
            f"{self.name} is declared in rows=, so the loss may only read it through "
            f"gr.embedding_lookup(table, ids). To use the whole table, as tied weights, weight "
            f"decay or a jax.tree.map over the parameters do, leave it out of rows=."
        )

    def __getattr__(self, name: str) -> Any:
        if not name.startswith("_") and name in _ARRAY_ATTRIBUTES:
            self._refuse_dense_use()
        raise AttributeError(name)

    def __getitem__(self, index: Any) -> "SparseTable":
        # `variable[...]` is how Flax NNX reads a parameter.
        return self if index is Ellipsis else self._refuse_dense_use()

    __array__ = __jax_array__ = __neg__ = __abs__ = _refuse_dense_use
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = _refuse_dense_use
    __matmul__ = __rmatmul__ = __truediv__ = __pow__ = _refuse_dense_use


_ARRAY_ATTRIBUTES = frozenset(
    ["T", "mT", "at", "dot", "max", "mean", "min", "ravel", "reshape", "sum", "take", "transpose"]
)


def valid_ids(ids: Any, count: int) -> Array:
    """`ids` as int32, with those out of range set to `count`."""
    ids = jnp.asarray(ids)
    if not jnp.issubdtype(ids.dtype, jnp.integer):
        raise TypeError(f"ids must be integers, not {ids.dtype}.")
    ids = ids.astype(summing_dtype(ids.dtype))
    return jnp.where((ids >= 0) & (ids < count), ids, count).astype(jnp.int32)


def take_or_poison(rows: Array, slots: Array, found: Array) -> Array:
    """`rows[slots]`. Where not `found`, both the value and the first row's gradient are NaN."""
    taken = jnp.take(rows, jnp.where(found, slots, 0), axis=0, mode="clip")
    poison = jnp.where(found, 1, jnp.nan).astype(rows.dtype)
    return taken * poison.reshape(poison.shape + (1,) * (rows.ndim - 1))
