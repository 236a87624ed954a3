"""One update of the reducer: weigh, accumulate, exchange."""

import dataclasses
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from gradreduce.compression._registry import Compression
from gradreduce.core.axis import Axis
from gradreduce.core.row_tensor import cleared, map_values
from gradreduce.core.varying import cond_or_idle
from gradreduce.exchange import Exchange, divide, run
from gradreduce.reducer import _window
from gradreduce.reducer._leaf import SparseAsDense, _tensors_allreduce
from gradreduce.reducer._plan import LeafRule
from gradreduce.reducer._state import ReducerState

# The reduced leaves, and the compressors' next state.
Reduced = tuple[list[Any], dict[str, Any]]


class Reduction(NamedTuple):
    """What an update gave. The verdicts are equal on all replicas, and Python bools if static."""

    grads: Any
    state: ReducerState
    ended: Any  # whether this update ended a window
    counts: Any  # whether it ended one that had some weight and did not overflow
    overflowed: Any  # whether it ended one that `skip_overflow` threw away


@dataclass(frozen=True)
class Update:
    """A reducer's settings, applied to one tree on one axis."""

    rules: list[LeafRule]
    axis: Axis
    mean: bool
    divisor: int
    steps: int
    warmup_steps: int
    bucket_bytes: int
    sparse_as_dense: SparseAsDense

    def __call__(
        self, leaves: list[Any], state: ReducerState, weight: Array | None
    ) -> tuple[list[Any], ReducerState]:
        if self.steps > 1:
            return self._accumulate(leaves, state, weight)
        if weight is None:
            reduced, compressor = self._exchange(leaves, state)
        else:
            total = self.axis.sum(weight)
            factor = _window.share(weight * self.axis.size, total)
            leaves = [
                _window.weighted(leaf, factor) if rule.is_shared else leaf
                for rule, leaf in zip(self.rules, leaves, strict=True)
            ]
            reduced, compressor = self._unless_empty(total, self._exchange(leaves, state), state)
        return reduced, state._replace(windows=state.windows + 1, compressor=compressor)

    def exchanges(self, leaves: list[Any], compressor: dict[str, Any]) -> list[Exchange[Any]]:
        return [
            _tensors_allreduce(
                leaf,
                compressor.get(rule.key),
                rule,
                self.axis,
                # Floats were divided by the window's length already; integers truncate once.
                self.divisor * (self.steps if self.mean and not rule.is_float else 1),
                self.sparse_as_dense,
            )
            for rule, leaf in zip(self.rules, leaves, strict=True)
        ]

    def uncompressed(self) -> "Update":
        rules = [dataclasses.replace(rule, algorithm=Compression.none) for rule in self.rules]
        return dataclasses.replace(self, rules=rules)

    def _exchange(self, leaves: list[Any], state: ReducerState) -> Reduced:
        def through(update: Update) -> Reduced:
            results = run(update.exchanges(leaves, state.compressor), self.axis, self.bucket_bytes)
            fresh = {
                rule.key: jax.tree.map(self.axis.vary, entry)
                for rule, (_, entry) in zip(update.rules, results, strict=True)
                if rule.has_state
            }
            return [leaf for leaf, _ in results], {**state.compressor, **fresh}

        if not self.warmup_steps:
            return through(self)
        is_warm = state.windows >= self.warmup_steps
        return cond_or_idle(is_warm, lambda: through(self), lambda _: through(self.uncompressed()))

    def _unless_empty(self, total: Array, result: Reduced, before: ReducerState) -> Reduced:
        """With no weight at all, not even a residual may be sent."""
        reduced, compressor = result
        is_empty = total == 0
        reduced = [
            jnp.where(is_empty, 0, leaf) if rule.has_state else leaf
            for rule, leaf in zip(self.rules, reduced, strict=True)
        ]
        kept = jax.tree.map(
            lambda old, new: jnp.where(is_empty, old, new), before.compressor, compressor
        )
        return reduced, kept

    def _accumulate(
        self, leaves: list[Any], state: ReducerState, weight: Array | None
    ) -> tuple[list[Any], ReducerState]:
        accumulated = state.accumulated | {
            rule.key: _window.added(
                state.accumulated[rule.key],
                _window.weighted(leaf, weight) if weight is not None and rule.is_float else leaf,
                state.micro_step,
                self.steps,
            )
            for rule, leaf in zip(self.rules, leaves, strict=True)
        }
        assert state.weight is not None
        weights = state.weight + (1 if weight is None else weight)
        state = state._replace(accumulated=accumulated, weight=weights)
        is_last = state.micro_step >= self.steps - 1
        reduced, changed = cond_or_idle(
            is_last,
            lambda: self._end_window(state, weights),
            lambda zeros: (
                [cleared(leaf) for leaf in zeros[0]],
                (state.compressor, accumulated, weights),
            ),
        )
        windows = state.windows + is_last.astype(jnp.int32)
        return reduced, ReducerState(windows, jnp.where(is_last, 0, state.micro_step + 1), *changed)

    def _end_window(self, state: ReducerState, weights: Array) -> tuple[list[Any], Any]:
        total = self.axis.sum(weights)

        def window(rule: LeafRule) -> Any:
            leaf = state.accumulated[rule.key]
            if self.mean and rule.is_float and rule.is_shared:
                return _window.weighted(leaf, _window.share(self.axis.size, total))
            if self.mean and rule.is_float:
                leaf = _window.weighted(leaf, _window.share(1, weights))
            elif self.mean and not rule.is_shared:
                leaf = map_values(lambda x: divide(x, self.steps), leaf)
            return leaf if rule.is_shared else map_values(lambda x: x.astype(rule.dtype), leaf)

        result = self._exchange([window(rule) for rule in self.rules], state)
        reduced, compressor = self._unless_empty(total, result, state)
        emptied = {key: cleared(buffer) for key, buffer in state.accumulated.items()}
        return reduced, (compressor, emptied, jnp.zeros_like(weights))
