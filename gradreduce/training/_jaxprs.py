"""Reading jaxprs for what depends on what, and for the collectives on the way."""

from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from jax.extend import core

from gradreduce.core.axis import axis_names

Marks = frozenset[Hashable]

UNMARKED: Marks = frozenset()

_GIVE_ALL_THE_SAME = ("psum", "pmax", "pmin", "all_gather")
_COLLECTIVES = (*_GIVE_ALL_THE_SAME, "all_to_all", "reduce_scatter", "ppermute")


class Collective(NamedTuple):
    axes: Marks
    scope: str  # the named scopes around it
    marks: Marks  # what reaches it


class Spreading:
    """Carries marks from a jaxpr's inputs to all that depends on them.

    A mark that is the name of an axis means "differs along it", and ends at a sum over that axis.
    In a loop, every input is taken to reach every output.
    """

    def __init__(self) -> None:
        self.found: list[Collective] = []

    def __call__(self, traced: Any, inputs: Sequence[Marks], scope: str = "") -> list[Marks]:
        """The marks of the outputs. `inputs` are those of the last inputs, constants included."""
        jaxpr = getattr(traced, "jaxpr", traced)
        variables = [*jaxpr.constvars, *jaxpr.invars]
        marks = dict(zip(reversed(variables), reversed(inputs), strict=False))
        self.along(jaxpr.eqns, marks, scope)
        return marks_of(jaxpr.outvars, marks)

    def along(self, equations: Iterable[Any], marks: dict[Any, Marks], outer: str = "") -> None:
        for equation in equations:
            inputs = marks_of(equation.invars, marks)
            scope = f"{outer}/{equation.source_info.name_stack}"
            if equation.primitive.name == "cond":
                branches = [self(x, inputs[1:], scope) for x in equation.params["branches"]]
                results = [inputs[0].union(*each) for each in zip(*branches, strict=True)]
            elif (body := called(equation)) is not None:
                results = self(body, inputs, scope)
            else:
                mixed = self.through(equation, UNMARKED.union(*inputs), scope)
                results = [mixed] * len(equation.outvars)
            marks.update(zip(equation.outvars, results, strict=True))

    def through(self, equation: Any, marks: Marks, scope: str) -> Marks:
        self.found += [Collective(*each, marks) for each in collectives(equation, scope)]
        is_sum = equation.primitive.name.startswith(_GIVE_ALL_THE_SAME)
        return (
            marks - _axes(equation)
            if is_sum and not equation.params.get("axis_index_groups")
            else marks
        )


def marks_of(atoms: Iterable[Any], marks: dict[Any, Marks]) -> list[Marks]:
    return [marks.get(x, UNMARKED) if isinstance(x, core.Var) else UNMARKED for x in atoms]


def called(equation: Any) -> Any:
    """The body of an equation that merely calls it, or else None."""
    calls = ("jit", "remat", "checkpoint", "closed_call", "custom_jvp_call", "custom_vjp_call")
    if not equation.primitive.name.startswith(calls):
        return None
    return equation.params.get("jaxpr", equation.params.get("call_jaxpr"))


def collectives(equation: Any, scope: str = "") -> Iterator[tuple[Marks, str]]:
    """The axes and the scope of each collective in an equation, at any depth."""
    if equation.primitive.name.startswith(_COLLECTIVES) and _axes(equation):
        yield _axes(equation), scope
    for jaxpr in core.jaxprs_in_params(equation.params):
        for inner in jaxpr.eqns:
            yield from collectives(inner, f"{scope}/{inner.source_info.name_stack}")


def _axes(equation: Any) -> Marks:
    names = equation.params.get("axes", equation.params.get("axis_name"))
    return UNMARKED if names == () else frozenset(axis_names(names))
