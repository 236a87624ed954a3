"""One update of the reducer: weigh, accumulate, exchange, and keep the result if it counts."""

import dataclasses
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from gradreduce.compression._base import Outcome, all_finite
from gradreduce.compression._registry import Compression
from gradreduce.core.axis import Axis
from gradreduce.core.dtypes import widen
from gradreduce.core.row_tensor import cleared, in_range, is_rows, map_values
from gradreduce.core.varying import cond_or_idle, vary_over, varying_axes
from gradreduce.exchange import divide, run_groups
from gradreduce.reducer._exchanges import Summing, Unit
from gradreduce.reducer._plan import LeafRule
from gradreduce.reducer._state import ReducerState

# These names stand around a `cond` that holds once a window, and one that holds after the warm-up.
# By them `TrainStep.traffic` knows how often the collectives inside will run.
WINDOW_SCOPE, WARM_SCOPE = "gradreduce.window_ends", "gradreduce.is_warm"


class Reduction(NamedTuple):
    """What an update gave. The verdicts are equal on all replicas, and Python bools if static."""

    grads: Any
    state: ReducerState
    ended: Any  # whether this update ended a window
    counts: Any  # whether it ended one that had some weight and did not overflow
    overflowed: Any  # whether it ended one that `skip_overflow` threw away


def weighted(leaf: Any, weight: Array) -> Any:
    """`weight * leaf`, widened. A weight of zero gives zeros, even from NaN."""

    def scale(x: Array) -> Array:
        x = widen(x)
        return jnp.where(weight == 0, 0, x * weight.astype(x.dtype))

    return map_values(scale, leaf)


def share(part: Array | float, total: Array) -> Array:
    """`part / total`, or zero where the total is."""
    return jnp.where(total == 0, 0, part / total)


@dataclass(frozen=True)
class Update:
    """A reducer's settings, applied to one tree on one axis."""

    rules: list[LeafRule]
    groups: list[list[Unit]]
    summing: Summing
    mean: bool
    steps: int
    warmup_steps: int
    bucket_bytes: int
    # The axes that agree on an overflow, or None where overflows are passed on.
    overflow_axes: tuple[Hashable, ...] | None = None

    @property
    def axis(self) -> Axis:
        return self.summing.axis

    def __call__(self, leaves: list[Any], state: ReducerState, weight: Array | None) -> Reduction:
        if self.steps > 1:
            return self._accumulate(leaves, state, weight)
        if weight is None:
            return self._exchange(leaves, state, has_weight=True)
        total = self.axis.sum(weight)
        factor = share(weight * self.axis.size, total)
        leaves = [
            weighted(leaf, factor) if rule.is_shared else leaf
            for rule, leaf in zip(self.rules, leaves, strict=True)
        ]
        return self._exchange(leaves, state, has_weight=total != 0)

    def _accumulate(self, leaves: list[Any], state: ReducerState, weight: Any) -> Reduction:
        accumulated = state.accumulated | {
            rule.key: self._added(
                state.accumulated[rule.key],
                weighted(leaf, weight) if weight is not None and rule.is_float else leaf,
                state.micro_step,
            )
            for rule, leaf in zip(self.rules, leaves, strict=True)
        }
        assert state.weight is not None
        state = state._replace(
            micro_step=state.micro_step + 1,
            accumulated=accumulated,
            weight=state.weight + (1 if weight is None else weight),
        )
        return self.end_window_if(state.micro_step >= self.steps, state)

    def _added(self, buffer: Any, leaf: Any, micro_step: Array) -> Any:
        if not is_rows(leaf):
            return buffer + leaf.astype(buffer.dtype)
        start = micro_step * (len(buffer.indices) // self.steps)
        return jax.tree.map(
            lambda whole, part: lax.dynamic_update_slice_in_dim(
                whole, part.astype(whole.dtype), start, axis=0
            ),
            buffer,
            in_range(leaf),
        )

    def end_window_if(self, ends: Array, state: ReducerState) -> Reduction:
        """Exchanges what has accumulated. Where it does not, the gradients are zeros."""

        def idle(zeros: Reduction) -> Reduction:
            return zeros._replace(grads=[cleared(x) for x in zeros.grads], state=state)

        with jax.named_scope(WINDOW_SCOPE):
            return cond_or_idle(ends, lambda: self._end_window(state), idle)

    def _end_window(self, state: ReducerState) -> Reduction:
        weights = state.weight
        assert weights is not None
        total = self.axis.sum(weights)

        def window(rule: LeafRule) -> Any:
            leaf = state.accumulated[rule.key]
            if self.mean and rule.is_float and rule.is_shared:
                return weighted(leaf, share(self.axis.size, total))
            if self.mean and rule.is_float:
                leaf = weighted(leaf, share(1, weights))
            elif self.mean and not rule.is_shared:
                leaf = map_values(lambda x: divide(x, self.steps), leaf)
            return leaf

        result = self._exchange([window(rule) for rule in self.rules], state, total != 0)
        emptied = result.state._replace(
            micro_step=jnp.zeros_like(state.micro_step),
            accumulated={key: cleared(buffer) for key, buffer in state.accumulated.items()},
            weight=jnp.zeros_like(weights),
        )
        return result._replace(state=emptied)

    def _exchange(self, leaves: list[Any], state: ReducerState, has_weight: Any) -> Reduction:
        def through(rules: list[LeafRule], groups: list[list[Unit]]) -> Reduction:
            def start(unit: Unit) -> Any:
                own = [rules[i] for i in unit], [leaves[i] for i in unit]
                return self.summing.exchange(*own, state.compressor)

            exchanges = [list(map(start, group)) for group in groups]
            results = run_groups(exchanges, self.axis, self.bucket_bytes)
            outcomes = dict(zip(_flat(groups), _flat(results), strict=True))
            return self._settle(rules, [outcomes[i] for i in range(len(rules))], state, has_weight)

        def uncompressed(_: Any) -> Reduction:
            rules = [dataclasses.replace(rule, algorithm=Compression.none) for rule in self.rules]
            return through(rules, [[[i] for i in _flat([group])] for group in self.groups])

        if not self.warmup_steps:
            return through(self.rules, self.groups)
        is_warm = state.windows >= self.warmup_steps
        with jax.named_scope(WARM_SCOPE):
            result: Reduction = cond_or_idle(
                is_warm, lambda: through(self.rules, self.groups), uncompressed
            )
        return result._replace(ended=True)

    def _settle(
        self, rules: list[LeafRule], outcomes: list[Outcome], state: ReducerState, has_weight: Any
    ) -> Reduction:
        """The one verdict on a window. Until here, no state has been written."""
        counts, overflowed = has_weight, False
        if self.overflow_axes is not None:
            finite = [all_finite(x) for own in outcomes for x in jax.tree.leaves(own.total)]
            # Local leaves and shards differ between devices, so the verdict must be exchanged.
            spoilt = (~jnp.all(jnp.array(finite))).astype(jnp.int32)
            overflowed = (Axis.over(self.overflow_axes).max(spoilt) > 0) & has_weight
            counts = ~overflowed & has_weight
        grads, compressor = [outcome.total for outcome in outcomes], dict(state.compressor)
        fits = self._sums_fit(rules, outcomes) if self.overflow_axes is None else {}
        for position, (rule, outcome) in enumerate(zip(rules, outcomes, strict=True)):
            if rule.has_state:
                keeps = outcome.finite & counts & fits.get(position, True)
                compressor[rule.key] = _newer_if(keeps, outcome.state, compressor[rule.key])
                # With no weight at all, not even a residual may be sent.
                grads[position] = jnp.where(has_weight, outcome.total, 0)
        # A window that does not count is no part of the warm-up. Later ones are, for is_boundary.
        passes = (state.windows >= self.warmup_steps) | counts if self.warmup_steps else 1
        state = state._replace(windows=state.windows + passes, compressor=compressor)
        return Reduction(grads, state, True, counts, overflowed)

    def _sums_fit(self, rules: list[LeafRule], outcomes: list[Outcome]) -> dict[int, Array]:
        """For each leaf with state, whether its sum is finite. Finite payloads can overflow too."""
        fits = {i: all_finite(outcomes[i].total) for i, rule in enumerate(rules) if rule.has_state}
        # Where each replica has only its own part of a sum, they must agree.
        if split := [i for i in fits if rules[i].split is not None]:
            spoilt = self.axis.max(jnp.int32(~jnp.stack([fits[i] for i in split])))
            fits |= zip(split, spoilt == 0, strict=True)
        return fits


def _newer_if(condition: Any, new: Any, old: Any) -> Any:
    return jax.tree.map(
        lambda x, y: vary_over(jnp.where(condition, x, y), varying_axes(y)), new, old
    )


def _flat(groups: list[list[list[Any]]]) -> list[Any]:
    return [x for group in groups for unit in group for x in unit]
