"""Two changes to a traced backward pass, which must be made inside its loops to be of any use.

Both run the jaxpr one equation at a time, and both rest on a gradient being linear.
"""

import collections
import contextlib
import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import jax
from jax import Array, lax
from jax.extend import core
from jax.extend.core import JaxprEqn

from gradreduce.training._jaxprs import AnyJaxpr, called, opened

RunBody = Callable[[AnyJaxpr, Sequence[Array]], list[Array]]

# These change no value's place. A mean over the replicas may be taken before or after them.
CASTS = ("convert_element_type", "copy", "sharding_constraint", "reshard")
# The same holds for these, which move and add up values.
LINEAR = (*CASTS, "add_any", "concatenate", "pad", "reshape", "rev", "squeeze", "transpose")
LINEAR += ("neg", "mul", "div")  # The last two count only where the other operand is a number.


class PerLayer(NamedTuple):
    """A function to apply to each layer's gradient, in place of the whole stack of them."""

    function: Callable[[Array], Array]
    commutes_with: Collection[str] = LINEAR


def run_per_layer(
    traced: AnyJaxpr, args: Sequence[Array], wanted: Mapping[int, PerLayer]
) -> list[Array]:
    """Runs a jaxpr, and applies `wanted[i]` to output `i` as early as it can.

    The backward pass of a scan over layers stacks their gradients. Reducing each one in the loop
    means that no replica ever holds its own gradient of all layers.
    """
    jaxpr = opened(traced)
    sources = _Sources(jaxpr)
    found = {i: sources.in_loops(jaxpr.outvars[i], change) for i, change in wanted.items()}
    pending = {source: wanted[i] for i, own in found.items() for source in own}

    def run(equation: JaxprEqn, operands: list[Array]) -> list[Array]:
        own = {i: pending[x] for i, x in enumerate(equation.outvars) if x in pending}
        inside = {i: x for i, x in own.items() if _is_made_in_loop(equation, i, x)}
        if not inside:
            results = _bind(equation, operands)
        else:
            results = _enter(equation, operands, functools.partial(run_per_layer, wanted=inside))
        here = own.keys() - inside
        return [own[i].function(x) if i in here else x for i, x in enumerate(results)]

    results = _evaluate(traced, args, run)
    late = {i for i, own in found.items() if not own}
    return [wanted[i].function(x) if i in late else x for i, x in enumerate(results)]


def made_in_loops(traced: AnyJaxpr, wanted: Mapping[int, PerLayer]) -> set[int]:
    """Those of the outputs in `wanted` that `run_per_layer` can change inside a loop."""
    jaxpr = opened(traced)
    sources = _Sources(jaxpr)
    return {i for i, change in wanted.items() if sources.in_loops(jaxpr.outvars[i], change)}


class _Sources:
    """Follows a jaxpr's output back to the loops that it comes from."""

    def __init__(self, jaxpr: core.Jaxpr) -> None:
        self._makers = {x: equation for equation in jaxpr.eqns for x in equation.outvars}
        atoms = [*jaxpr.outvars, *(x for equation in jaxpr.eqns for x in equation.invars)]
        self._uses = collections.Counter(x for x in atoms if isinstance(x, core.Var))

    def in_loops(self, atom: Any, change: PerLayer) -> list[core.Var]:
        """The variables to change in place of `atom`. There are none unless a loop makes one."""
        if not self._is_private(atom):
            return []
        equation = self._makers[atom]
        if _is_made_in_loop(equation, equation.outvars.index(atom), change):
            return [atom]
        name = equation.primitive.name
        operands: list[Any] = [x for x in equation.invars if isinstance(x, core.Var)]
        is_product = name in ("mul", "div") and operands != equation.invars[:1]
        if name not in change.commutes_with or is_product:
            return []
        found = {x: self.in_loops(x, change) for x in operands if self._is_private(x)}
        if len(found) < len(operands) or not any(found.values()):
            return []
        return [source for x, sources in found.items() for source in sources or [x]]

    def _is_private(self, atom: Any) -> bool:
        """Whether changing `atom` changes only the one value that is computed from it."""
        return isinstance(atom, core.Var) and atom in self._makers and self._uses[atom] == 1


def _is_made_in_loop(equation: JaxprEqn, position: int, change: PerLayer) -> bool:
    if equation.primitive.name == "scan":
        return position >= _scan_sizes(equation)[1]
    body = called(equation)
    return body is not None and bool(made_in_loops(body, {position: change}))


def run_without_nans(
    traced: AnyJaxpr,
    args: Sequence[Array],
    is_cotangent: Sequence[bool],
    clear: Callable[[Array], Array],
) -> list[Array]:
    """Runs a jaxpr, and applies `clear` to each cotangent before a collective can spread it.

    On a replica without examples the loss's cotangent is zero, but the derivative of a masked mean
    multiplies it by 1/0. `clear` puts the zero back. `is_cotangent` marks those among `args`.
    """
    jaxpr = opened(traced)
    cotangents = {x for x, flag in zip(jaxpr.invars, is_cotangent, strict=True) if flag}

    def run(equation: JaxprEqn, operands: list[Array]) -> list[Array]:
        flags = [isinstance(x, core.Var) and x in cotangents for x in equation.invars]
        if not any(flags):
            return _bind(equation, operands)
        cotangents.update(equation.outvars)
        name = equation.primitive.name
        if name == "scan":  # What it carries may become a cotangent after the first iteration.
            consts, carried = _scan_sizes(equation)
            flags[consts : consts + carried] = [True] * carried
        is_plain_cond = name == "cond" and not equation.params.get("branches_platforms")
        if name == "scan" or is_plain_cond or called(equation) is not None:
            inner = flags[is_plain_cond:]  # A cond's first operand chooses the branch.
            return _enter(
                equation, operands, lambda body, xs: run_without_nans(body, xs, inner, clear)
            )
        results = _bind(equation, operands)
        return results if all(flags) else list(map(clear, results))

    return _evaluate(traced, args, run)


def _evaluate(
    traced: AnyJaxpr, args: Sequence[Array], run: Callable[[JaxprEqn, list[Array]], list[Array]]
) -> list[Array]:
    jaxpr = opened(traced)
    values = dict(zip(jaxpr.constvars, getattr(traced, "consts", ()), strict=True))
    values.update(zip(jaxpr.invars, args, strict=True))

    def read(atoms: Sequence[Any]) -> list[Array]:
        return [values[x] if isinstance(x, core.Var) else x.val for x in atoms]

    for equation in jaxpr.eqns:
        values.update(zip(equation.outvars, run(equation, read(equation.invars)), strict=True))
    return read(jaxpr.outvars)


def _bind(equation: JaxprEqn, operands: list[Array]) -> list[Array]:
    primitive, scope = equation.primitive, str(equation.source_info.name_stack)
    with equation.ctx.manager, jax.named_scope(scope) if scope else contextlib.nullcontext():
        results = primitive.bind(*operands, **primitive.get_bind_params(equation.params))
    return list(results) if primitive.multiple_results else [results]


def _enter(equation: JaxprEqn, operands: list[Array], run_body: RunBody) -> list[Array]:
    """Runs a scan, a cond or a call, with `run_body(jaxpr, args)` in place of each body."""
    params = equation.params
    if equation.primitive.name == "cond":
        branches = [lambda *args, body=body: run_body(body, args) for body in params["branches"]]
        return list(lax.switch(operands[0], branches, *operands[1:]))
    if equation.primitive.name != "scan":
        if params.get("prevent_cse"):  # This is how jax.checkpoint forces its recomputation.
            operands = lax.optimization_barrier(operands)
        body: Any = called(equation)
        return run_body(body, operands)
    consts, carried = _scan_sizes(equation)

    def iteration(carry: list[Array], slices: list[Array]) -> tuple[list[Array], list[Array]]:
        results = run_body(params["jaxpr"], [*operands[:consts], *carry, *slices])
        return results[:carried], results[carried:]

    first, stacks = operands[consts : consts + carried], operands[consts + carried :]
    options = {name: params[name] for name in ("length", "reverse", "unroll")}
    last, stacked = lax.scan(iteration, first, stacks, **options)
    return [*last, *stacked]


def _scan_sizes(equation: JaxprEqn) -> tuple[int, int]:
    """How many constants a scan has, and how many values it carries."""

    # Versions of JAX record these differently, but in all of them only a stack changes its shape.
    def unstacked(outer: Sequence[Any], inner: Sequence[Any]) -> int:
        return sum(x.aval.shape == y.aval.shape for x, y in zip(outer, inner, strict=True))

    body = equation.params["jaxpr"].jaxpr
    carried = unstacked(equation.outvars, body.outvars)
    return unstacked(equation.invars, body.invars) - carried, carried
