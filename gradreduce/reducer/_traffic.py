"""Counts the bytes of a reduction by tracing it."""

import math
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding

from gradreduce.core.axis import Axis
from gradreduce.core.dtypes import summing_dtype
from gradreduce.core.row_tensor import is_rows
from gradreduce.core.tables import as_html, as_text
from gradreduce.exchange import Sum, SumScatter, metered, run
from gradreduce.reducer._plan import LeafRule, Plan
from gradreduce.reducer._state import empty_buffer
from gradreduce.reducer._update import Update

_MOST_ROWS_SHOWN = 20


class _Row(NamedTuple):
    leaf: str
    shape: str
    method: str
    sent: float
    dense: float


@dataclass(frozen=True, repr=False)
class Traffic:
    """What one replica sends, after any warm-up. It prints as a table.

    Attributes:
        replicas: The replica count that the figures are for.
        bytes_per_step: For one `update`. With accumulation, the window's bytes over its length.
        uncompressed_bytes_per_step: The same for an all-reduce of dense, uncompressed leaves.
        by_axis: `bytes_per_step` for each of the reducer's axes.
    """

    replicas: int
    bytes_per_step: int
    uncompressed_bytes_per_step: int
    by_axis: dict[Hashable, int] = field(hash=False)
    _rows: tuple[_Row, ...]

    @property
    def saving(self) -> float:
        """How many times fewer bytes are sent than uncompressed."""
        return _ratio(self.uncompressed_bytes_per_step, self.bytes_per_step)

    def _table(self) -> list[tuple[str, ...]]:
        rows = sorted(self._rows, key=lambda row: -row.sent)
        rows, rest = rows[:_MOST_ROWS_SHOWN], rows[_MOST_ROWS_SHOWN:]
        if rest:
            sent, dense = sum(row.sent for row in rest), sum(row.dense for row in rest)
            rows.append(_Row(f"{len(rest)} more", "", "", sent, dense))
        total = f"total, {self.replicas} replicas"
        rows.append(_Row(total, "", "", self.bytes_per_step, self.uncompressed_bytes_per_step))
        axes = self.by_axis if len(self.by_axis) > 1 else {}
        return [
            ("leaf", "shape", "sent as", "bytes per step", "uncompressed", "saving"),
            *(
                (*names, f"{sent:,.0f}", f"{dense:,.0f}", f"{_ratio(dense, sent):.1f}x")
                for *names, sent, dense in map(tuple[Any, ...], rows)
            ),
            *((f"over {name!r}", "", "", f"{sent:,}", "", "") for name, sent in axes.items()),
        ]

    def __repr__(self) -> str:
        return as_text(self._table(), text_columns=3)

    def _repr_html_(self) -> str:
        return as_html(self._table())


def device_shards(
    tree: Any, names: tuple[Hashable, ...], sizes: Mapping[Any, int]
) -> tuple[Any, dict[str, int]]:
    """A device's share of each gradient, and by path the dimension that the replicas split."""
    splits = {}

    def shard(path: Any, leaf: Any) -> Any:
        is_traced = isinstance(leaf, jax.core.Tracer)
        sharding = getattr(jax.typeof(leaf) if is_traced else leaf, "sharding", None)
        if not isinstance(sharding, NamedSharding):
            return leaf
        shape = list(leaf.shape)
        for dimension, entry in enumerate(sharding.spec):
            axes = entry if isinstance(entry, tuple) else (entry,)
            if set(names) <= set(axes):
                splits[jax.tree_util.keystr(path)] = dimension
            for name in set(axes) - {None, *names}:
                shape[dimension] //= sizes.get(name, sharding.mesh.shape[name])
        return jax.ShapeDtypeStruct(shape, leaf.dtype)

    return jax.tree.map_with_path(shard, tree, is_leaf=is_rows), splits


def count_traffic(
    plan: Plan, sizes: dict[Hashable, int], bind: Callable[[Axis], Update]
) -> Traffic:
    rows, by_axis, replicas = [], dict.fromkeys(sizes, 0.0), math.prod(sizes.values())
    for rule in plan.rules:
        if rule.split is not None and rule.shape[rule.split] % replicas:
            raise ValueError(
                f"{rule.name} is sharded over the replicas along an axis of "
                f"{rule.shape[rule.split]}, which does not divide among {replicas}."
            )

    def trace(leaves: list[Any]) -> None:
        update = bind(Axis.bind(tuple(sizes)))
        if update.steps > 1:
            leaves = [empty_buffer(leaf, update.steps) for leaf in leaves]
        known: dict[Any, dict[Any, float]] = {}
        for unit in sorted(unit for group in update.groups for unit in group):
            rules, own = [plan.rules[i] for i in unit], [leaves[i] for i in unit]
            # Models repeat their shapes, and tracing is the whole cost here.
            kind = tuple(
                (x.shape, x.nbytes, x.dtype, x.is_sparse, x.is_shared, x.split, id(x.algorithm))
                for x in rules
            )
            if kind not in known:
                states = {x.key: x.algorithm._init_state(x.shape) for x in rules if x.has_state}
                exchange = update.summing.exchange(rules, own, states)
                [known[kind]] = run([metered(exchange, update.axis)], update.axis)
            for name, sent in known[kind].items():
                by_axis[name] += sent / update.steps
            for rule in rules:
                part = rule.nbytes / max(sum(x.nbytes for x in rules), 1) if rules[1:] else 1
                size = math.prod(rule.shape) * summing_dtype(rule.dtype).itemsize
                dense = (Sum if rule.split is None else SumScatter).cost(size, replicas)
                dense *= rule.is_shared
                costs = part * sum(known[kind].values()) / update.steps, dense / update.steps
                rows.append(
                    _Row(rule.name, f"{rule.dtype}{list(rule.shape)}", _method(rule), *costs)
                )

    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(jnp.shape(x), x.dtype), plan.leaves)
    jax.make_jaxpr(trace, axis_env=list(sizes.items()))(shapes)
    sent, dense = sum(row.sent for row in rows), sum(row.dense for row in rows)
    rounded = {name: round(nbytes) for name, nbytes in by_axis.items()}
    return Traffic(replicas, round(sent), round(dense), rounded, tuple(rows))


def _method(rule: LeafRule) -> str:
    if not rule.is_shared:
        return "local"
    return "rows" if rule.is_sparse else repr(rule.algorithm)


def _ratio(dense: float, sent: float) -> float:
    return dense / sent if sent else math.inf if dense else 1.0
