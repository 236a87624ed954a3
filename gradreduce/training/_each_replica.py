"""Runs one replica's function on all of them under jit, leaving the model's axes to the compiler.

The function is written as for the whole mesh, so its shardings may name the replicas' axes. Within
one replica those mean nothing, and vmap refuses them, so they are taken out of its jaxpr. Explicit
axes become Auto there, as vmap mistypes collectives over them.
"""

from collections.abc import Callable, Iterator
from typing import Any

import jax
from jax import Array, lax
from jax.extend import core
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from gradreduce.training._mesh import Grid, less

_SPARE_AXIS = "_replicas"
_READ_WEIGHTS = ("dot_general", "conv_general_dilated", "gather")


class EachReplica:
    """`function`, traced for `args`, to run on each replica. The context must be the mesh.

    `is_stacked`, a prefix of `args`, marks the leaves with a leading replica axis. All results
    have one.
    """

    def __init__(
        self, grid: Grid, function: Callable[..., Any], args: Any, is_stacked: Any
    ) -> None:
        leaves, structure = jax.tree.flatten(args)
        self._grid, self._flags = grid, jax.tree.leaves(jax.tree.broadcast(is_stacked, args))
        self._traced, self._shapes = _trace(
            grid, lambda *xs: function(*jax.tree.unflatten(structure, xs)), leaves, self._flags
        )

    @property
    def is_differentiable(self) -> bool:
        """Custom rules are traced late: too late for their types and shardings to be changed."""
        late = ("custom_vjp", "custom_jvp") if self._grid.mesh.explicit_axes else ("custom_vjp",)
        return not any(name.startswith(late) for name in _primitives(self._traced.jaxpr))

    def __call__(self, *args: Any, keeps_apart: bool = True) -> Any:
        """With `keeps_apart`, a sharded weight is gathered, and activations are not exchanged."""
        grid, flags = self._grid, self._flags
        jaxpr = _Retyping(grid, keeps_apart).jaxpr(self._traced.jaxpr)
        sizes = [grid.mesh.shape[name] for name in grid.names]

        def by_replica(x: Array) -> Array:
            spec = P(grid.names, *[P.UNCONSTRAINED] * (x.ndim - 1))
            constrained: Array = lax.with_sharding_constraint(x, spec)
            return constrained

        def run(consts: list[Any], leaves: list[Any]) -> list[Array]:
            function = core.jaxpr_as_fun(core.ClosedJaxpr(jaxpr, consts))
            inputs = (
                by_replica(x).reshape(*sizes, *x.shape[1:]) if flag else x
                for x, flag in zip(leaves, flags, strict=True)
            )
            results = grid.vmap(function, tuple(0 if x else None for x in flags), 0)(*inputs)
            return [by_replica(x.reshape(grid.replicas, *x.shape[len(sizes) :])) for x in results]

        specs = [grid.stacked(x.sharding.spec) for x in self._traced.out_avals]
        results = grid.automatic(run, specs)(list(self._traced.consts), jax.tree.leaves(args))
        return jax.tree.unflatten(jax.tree.structure(self._shapes), results)


def _primitives(jaxpr: Any) -> Iterator[str]:
    yield from (equation.primitive.name for equation in jaxpr.eqns)
    for inner in core.subjaxprs(jaxpr):
        yield from _primitives(inner)


def _trace(grid: Grid, function: Any, leaves: list[Any], flags: list[bool]) -> tuple[Any, Any]:
    mesh = jax.sharding.get_abstract_mesh()
    axes = [(name, mesh.shape[name]) for name in grid.names]

    def on(mesh: AbstractMesh, dropped: Any) -> tuple[Any, Any]:
        def typed(x: Any, is_stacked: bool) -> jax.ShapeDtypeStruct:
            aval = jax.typeof(x)
            shape, spec = aval.shape, [*aval.sharding.spec]
            if is_stacked:  # Its first dimension is typed as the whole batch's would be.
                shape, spec = shape[1:], spec[1:]
                spec = [spec[0] or grid.names, *spec[1:]] if spec else spec
            sharding = NamedSharding(mesh, less(P(*spec), (*dropped, *mesh.auto_axes)))
            return jax.ShapeDtypeStruct(
                shape, aval.dtype, sharding=sharding, weak_type=aval.weak_type
            )

        with jax.sharding.use_abstract_mesh(mesh):
            trace = jax.make_jaxpr(function, axis_env=axes, return_shape=True)
            result: tuple[Any, Any] = trace(*map(typed, leaves, flags))
        return result

    try:
        return on(mesh, grid.names)
    except Exception:
        if not set(grid.names) & set(mesh.explicit_axes):
            raise
        # Explicit types must match and divide, which those of a model that names the replicas'
        # axes may not on one replica's part. They do on a mesh where those axes have length 1.
        sizes = [1 if name in grid.names else size for name, size in mesh.shape.items()]
        narrowed = AbstractMesh(
            (*sizes, grid.replicas),
            (*mesh.axis_names, _SPARE_AXIS),
            (*mesh.axis_types, AxisType.Explicit),
            abstract_device=mesh.abstract_device,
        )
        return on(narrowed, ())


class _Retyping:
    """Copies a jaxpr onto Auto axes, with the replicas' axes taken out of every sharding."""

    def __init__(self, grid: Grid, keeps_apart: bool) -> None:
        self._names, self._mesh = grid.names, jax.sharding.get_abstract_mesh()
        self._pinned = _READ_WEIGHTS if keeps_apart else ()
        self._copies: dict[int, tuple[Any, Any]] = {}

    def jaxpr(self, jaxpr: Any) -> Any:
        return jaxpr.replace(
            constvars=list(map(self._value, jaxpr.constvars)),
            invars=list(map(self._value, jaxpr.invars)),
            outvars=list(map(self._value, jaxpr.outvars)),
            eqns=[new for old in jaxpr.eqns for new in self._equations(old)],
        )

    def _equations(self, old: Any) -> list[Any]:
        """The copy, and a constraint if the model stated its type or it must stay in a replica."""
        inputs, outputs = list(map(self._value, old.invars)), list(map(self._value, old.outvars))
        params = {name: self._value(x) for name, x in old.params.items()}
        stated = old.params.get("out_sharding") or old.params.get("dst_sharding")
        with (
            old.ctx.manager,
            jax.sharding.use_abstract_mesh(self._value(jax.sharding.get_abstract_mesh())),
        ):
            new = core.new_jaxpr_eqn(
                inputs, outputs, old.primitive, params, old.effects, old.source_info
            )
            if isinstance(stated, NamedSharding) and stated.mesh.explicit_axes:
                spec = less(stated.spec, self._names)
            elif (
                old.primitive.name in self._pinned
                and not jax.sharding.get_abstract_mesh().manual_axes
            ):
                spec = P(*[P.UNCONSTRAINED] * outputs[0].aval.ndim)  # vmap adds the replicas' axes
            else:
                return [new]
            free = core.Var(outputs[0].aval)
            (constraint,) = jax.make_jaxpr(lambda x: lax.with_sharding_constraint(x, spec))(
                free.aval
            ).eqns
        return [new.replace(outvars=[free]), constraint.replace(invars=[free], outvars=outputs)]

    def _value(self, x: Any) -> Any:
        # Variables must keep their identity, and a function that is called twice is lowered once.
        if id(x) not in self._copies:
            self._copies[id(x)] = x, self._copy(x)
        return self._copies[id(x)][1]

    def _copy(self, x: Any) -> Any:
        if isinstance(x, core.Var | core.Literal):
            sharding = getattr(x.aval, "sharding", None)
            if self._value(sharding) == sharding:
                return x
            aval = x.aval.update(sharding=self._value(sharding))
            return core.Literal(x.val, aval) if isinstance(x, core.Literal) else type(x)(aval)
        if isinstance(x, core.ClosedJaxpr):
            return core.ClosedJaxpr(self.jaxpr(x.jaxpr), x.consts)
        if isinstance(x, core.Jaxpr):
            return self.jaxpr(x)
        if isinstance(x, NamedSharding):
            dropped = (*self._names, *x.mesh.explicit_axes)
            return x.update(mesh=self._value(x.mesh), spec=less(x.spec, dropped))
        if isinstance(x, Mesh | AbstractMesh) and x.explicit_axes:
            kinds = [AxisType.Auto if kind == AxisType.Explicit else kind for kind in x.axis_types]
            mesh = self._mesh if _SPARE_AXIS in x.axis_names else x
            return mesh.update(axis_types=tuple(kinds[: len(mesh.axis_names)]))
        return tuple(map(self._value, x)) if type(x) is tuple else x
