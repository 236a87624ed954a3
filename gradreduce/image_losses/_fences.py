"""Ways to make XLA store a step's result.

Without one, XLA fuses a pass of the window into the next and computes it again for each tap,
which is over ten times slower.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, Protocol, TypeVar

import jax
import jax.numpy as jnp
from jax import lax

T = TypeVar("T")
_barrier: Callable[[Any], Any] = lax.optimization_barrier


class Fence(Protocol):
    """Runs a step and returns its stored result."""

    def __call__(self, step: Callable[[], T]) -> T: ...


def barrier_fence(step: Callable[[], T]) -> T:
    """The fence for accelerators, where a branch would wait for the host."""
    result: T = _barrier(step())
    return result


@dataclasses.dataclass(frozen=True)
class BranchFence:
    """The fence for CPUs, where JAX 0.10 drops barriers before it fuses, but keeps branches.

    `always` is true, in a way that the compiler cannot see.
    """

    always: jax.Array = dataclasses.field(default_factory=lambda: _barrier(jnp.array(True)))

    def __call__(self, step: Callable[[], T]) -> T:
        traced_once = jax.jit(step)
        result: T = lax.cond(
            self.always, traced_once, lambda: jax.tree.map(jnp.zeros_like, traced_once())
        )
        return result
