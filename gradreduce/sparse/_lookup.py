"""Embedding lookups whose gradient is a RowTensor."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from gradreduce.core.paths import plain_keys, shown
from gradreduce.sparse._table import SparseTable, take_or_poison, valid_ids

# Given the loss's arguments after the parameters, returns {"path/of/table": ids}.
Rows = Callable[..., Mapping[Any, Any]]


def embedding_lookup(table: Any, ids: Any) -> Array:
    """`table[ids]`, with a sparse gradient where the table is declared in `rows=`.

    An id that is negative, too large or not declared gives a row of NaN and a NaN gradient, even
    if the row is masked out later. Replace padding with a real id before the lookup.
    """
    if hasattr(table, "get_value"):  # a Flax NNX Variable
        table = table.get_value()
    if isinstance(table, SparseTable):
        return table.lookup(ids)
    table = jnp.asarray(table)
    _check_table(table, "table")
    ids = valid_ids(ids, table.shape[0])
    return take_or_poison(table, ids, ids < table.shape[0])


def sparse_value_and_grad(
    loss_fn: Callable[..., Any], rows: Rows, *, has_aux: bool = False
) -> Callable[..., tuple[Any, Any]]:
    """Like `jax.value_and_grad`, but the tables named by `rows` get RowTensor gradients.

    Args:
        loss_fn: `loss_fn(params, *args, **kwargs)`. It reads those tables only through
            `embedding_lookup`.
        rows: `rows(*args)` returns a dict from each table's path in `params`, such as
            "encoder/embedding", to all the ids that will be looked up in it: an array or a list
            of arrays. Nested dicts work too.
        has_aux: Whether `loss_fn` returns `(loss, aux)`.
    """

    @functools.wraps(loss_fn)
    def value_and_grad(params: Any, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
        named, structure = jax.tree.flatten_with_path(params)
        tables = _declared_tables(named, rows(*args))

        def loss_of_rows(inputs: list[Any]) -> Any:
            leaves = [
                dataclasses.replace(tables[i], rows=x[0], witness=x[1]) if i in tables else x
                for i, x in enumerate(inputs)
            ]
            return loss_fn(jax.tree.unflatten(structure, leaves), *args, **kwargs)

        inputs = [
            (tables[i].rows, tables[i].witness) if i in tables else leaf
            for i, (_, leaf) in enumerate(named)
        ]
        value, grads = jax.value_and_grad(loss_of_rows, has_aux=has_aux)(inputs)
        return value, jax.tree.unflatten(
            structure,
            [tables[i].gradient(*grad) if i in tables else grad for i, grad in enumerate(grads)],
        )

    return value_and_grad


def _declared_tables(named: list[tuple[Any, Any]], declared: Any) -> dict[int, SparseTable]:
    """The stand-in for each declared table, by its position among the leaves."""
    if not isinstance(declared, Mapping):
        raise TypeError(
            f"rows must return a dict from each table's path to its ids, such as "
            f"{{'embedding': batch['ids']}}; got {type(declared).__name__}."
        )
    paths = ["/".join(plain_keys(path)) for path, _ in named]
    wanted: dict[int, list[Array]] = {}
    for key, ids in _flattened(declared):
        # A path may stop short of wrappers, such as the Variable that holds a Flax parameter.
        matches = [i for i, path in enumerate(paths) if f"{path}/".startswith(f"{key}/")]
        if len(matches) != 1:
            raise ValueError(
                f"rows names {key!r}, which matches {len(matches)} parameters instead of one. "
                f"Their paths are {paths[:20]}{' and more' if len(paths) > 20 else ''}."
            )
        wanted.setdefault(matches[0], []).extend(jax.tree.leaves(ids))
    tables = {}
    for position, parts in wanted.items():
        path, table = named[position]
        table, name = jnp.asarray(table), shown(path, "params")
        _check_table(table, name)
        flat = [valid_ids(part, table.shape[0]).ravel() for part in parts]
        ids = jnp.concatenate([jnp.zeros(0, jnp.int32), *flat])
        tables[position] = SparseTable.of(table, ids, name)
    return tables


def _flattened(declared: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in declared.items():
        if isinstance(value, Mapping):
            yield from _flattened(value, f"{prefix}{key}/")
        elif value is not None:
            yield f"{prefix}{key}", value


def _check_table(table: Array, name: str) -> None:
    if not table.shape or not table.shape[0] or not jnp.issubdtype(table.dtype, jnp.inexact):
        raise TypeError(
            f"{name} must be a float array with at least one row; got "
            f"{table.dtype}{list(table.shape)}."
        )
