"""What the reducer asks of a compressor, and the error feedback that most of them share."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from gradreduce.core.axis import Axis
from gradreduce.core.dtypes import widen
from gradreduce.core.row_tensor import RowTensor
from gradreduce.core.varying import cond_or_idle, vary_over, varying_axes
from gradreduce.exchange import Exchange, Sum, gather_rows

_SMALLEST_FOR_A_BRANCH = 2**17


class Algorithm(ABC):
    """Sums one float32 leaf over the replicas. The methods are private to the package."""

    _stateful: ClassVar[bool] = False

    def _applies_to(self, shape: tuple[int, ...]) -> bool:
        """Whether a leaf is worth compressing. Others are summed exactly and have no state."""
        return True

    def _init_state(self, shape: tuple[int, ...]) -> Any:
        return None

    @abstractmethod
    def _sum(self, grad: Array, state: Any, axis: Axis) -> Exchange[tuple[Array, Any]]:
        """The sum of what the replicas sent, and this replica's next state."""

    def _gather_rows(self, rows: RowTensor, axis: Axis) -> Exchange[RowTensor]:
        return gather_rows(rows, axis)

    def _sum_table(self, table: Array, axis: Axis) -> Exchange[Array]:
        """Sums a RowTensor that was made dense. It has no state, so most send it as it is."""
        total: Array = yield Sum(widen(table))
        return total


class Outcome(NamedTuple):
    total: Array
    next_state: Callable[[], dict[str, Array]]  # deferred, so that it can overwrite the last
    finite: Array  # equal on all replicas


class ErrorFeedback(Algorithm):
    """Keeps what was not sent in a residual, and adds it to the next gradient."""

    _stateful = True

    def _init_state(self, shape: tuple[int, ...]) -> dict[str, Array]:
        return {"residual": jnp.zeros(shape, jnp.float32)}

    @abstractmethod
    def _send(self, grad: Array, state: dict[str, Array], axis: Axis) -> Exchange[Outcome]:
        """Sends as much as it can of `grad + state["residual"]`."""

    def _sum(self, grad: Array, state: Any, axis: Axis) -> Exchange[tuple[Array, Any]]:
        outcome = yield from self._send(grad, state, axis)
        return settle(outcome.total, outcome.finite, outcome.next_state, state)


def settle(
    total: Array, finite: Array, next_state: Callable[[], Any], before: Any
) -> tuple[Array, Any]:
    """Makes a non-finite gradient show in the result and leave no trace in the state."""

    def updated() -> Any:
        return jax.tree.map(
            lambda new, old: vary_over(new, varying_axes(old)), next_state(), before
        )

    # XLA:CPU writes over a residual only in a loop with no reshape in it, and a branch keeps
    # those out. On an accelerator a branch would wait for the host.
    if jax.default_backend() == "cpu" and total.size >= _SMALLEST_FOR_A_BRANCH:
        kept = cond_or_idle(finite, updated, lambda _: before)
    else:
        kept = jax.tree.map(lambda new, old: jnp.where(finite, new, old), next_state(), before)
    return jnp.where(finite, total, jnp.nan), kept


def all_finite(x: Array) -> Array:
    return jnp.all(jnp.isfinite(x))
