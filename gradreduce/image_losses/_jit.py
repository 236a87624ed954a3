"""`jax.jit` as a decorator that keeps a function's type."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import jax

F = TypeVar("F", bound=Callable[..., Any])


def jit(*static: str) -> Callable[[F], F]:
    """Compiles a function, once for each value of the `static` arguments."""

    def decorate(function: F) -> F:
        return cast(F, jax.jit(function, static_argnames=static))

    return decorate
