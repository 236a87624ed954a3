"""Finds the order in which the backward pass yields the gradients."""

import warnings
from collections.abc import Sequence
from typing import Any

import jax
from jax.extend.core import Var

from gradreduce.core.jax_private import traced_origin


def backward_order(leaves: Sequence[Any]) -> list[int]:
    """Positions of `leaves`, by the length of the longest chain of operations behind each.

    A tree's own order says little, as dicts sort their keys. Ties go to the later leaf.
    """
    try:
        origins = [traced_origin(jax.tree.leaves(leaf)[-1]) for leaf in leaves]
    except ImportError as error:
        # The order only lets transfers overlap with the backward pass. No result depends on it.
        warnings.warn(f"{error} Gradients are sent in the order of their tree.", stacklevel=2)
        origins = [(None, None)] * len(leaves)
    depths: dict[Var, int] = {}
    for equations in {equations for _, equations in origins if equations is not None}:
        _measure(equations(), depths)
    return sorted(range(len(leaves)), key=lambda i: (_depth(origins[i][0], depths), -i))


def _measure(equations: Sequence[Any], depths: dict[Var, int]) -> None:
    for equation in equations:
        inputs = [_depth(x, depths) for x in equation.invars]
        outputs = [max(inputs, default=0) + 1] * len(equation.outvars)
        inner = equation.params.get("jaxpr")
        inner = getattr(inner, "jaxpr", inner)
        # The whole backward pass may be one call of a jitted or mapped function.
        if inner and (len(inner.invars), len(inner.outvars)) == (len(inputs), len(outputs)):
            inside = dict(zip(inner.invars, inputs, strict=True))
            _measure(inner.eqns, inside)
            outputs = [_depth(x, inside) for x in inner.outvars]
        depths.update(zip(equation.outvars, outputs, strict=True))


def _depth(x: Any, depths: dict[Var, int]) -> int:
    return depths.get(x, 0) if isinstance(x, Var) else 0
