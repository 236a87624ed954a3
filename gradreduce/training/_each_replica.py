"""Runs one replica's function on all of them under jit, leaving the model's axes to the compiler.

The function is written as for the whole mesh, so its shardings may name the replicas' axes. Within
one replica those mean nothing, and vmap refuses them, so they are taken out of its jaxpr. Explicit
axes become Auto there, as vmap mistypes collectives over them.
"""

from collections.abc import Callable
from typing import Any

import jax
from jax import Array, lax
from jax.extend import core
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from gradreduce.training._mesh import Grid, less

_SPARE_AXIS = "_replicas"


def each_replica(grid: Grid, function: Callable[..., Any], args: Any, is_stacked: Any) -> Any:
    """`function(*args)` on each replica, with its results stacked. The context must be the mesh.

    `is_stacked`, a prefix of `args`, marks the leaves that have a leading replica axis.
    """
    leaves, structure = jax.tree.flatten(args)
    flags = jax.tree.leaves(jax.tree.broadcast(is_stacked, args))
    traced, shapes = _trace(
        grid, lambda *xs: function(*jax.tree.unflatten(structure, xs)), leaves, flags
    )
    jaxpr, sizes = _Retyping(grid).jaxpr(traced.jaxpr), [grid.mesh.shape[x] for x in grid.names]

    def by_replica(x: Array) -> Array:
        spec = P(grid.names, *[P.UNCONSTRAINED] * (x.ndim - 1))
        constrained: Array = lax.with_sharding_constraint(x, spec)
        return constrained

    def run(consts: list[Any], leaves: list[Any]) -> list[Array]:
        mapped = grid.vmap(
            core.jaxpr_as_fun(core.ClosedJaxpr(jaxpr, consts)),
            tuple(0 if flag else None for flag in flags),
            0,
        )
        inputs = (
            by_replica(x).reshape(*sizes, *x.shape[1:]) if flag else x
            for x, flag in zip(leaves, flags, strict=True)
        )
        return [
            by_replica(x.reshape(grid.replicas, *x.shape[len(sizes) :])) for x in mapped(*inputs)
        ]

    specs = [grid.stacked(x.sharding.spec) for x in traced.out_avals]
    results = grid.automatic(run, specs)(list(traced.consts), leaves)
    return jax.tree.unflatten(jax.tree.structure(shapes), results)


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

    def __init__(self, grid: Grid) -> None:
        self._names, self._mesh = grid.names, jax.sharding.get_abstract_mesh()
        self._copies: dict[int, tuple[Any, Any]] = {}

    def jaxpr(self, jaxpr: Any) -> Any:
        return jaxpr.replace(
            constvars=list(map(self._value, jaxpr.constvars)),
            invars=list(map(self._value, jaxpr.invars)),
            outvars=list(map(self._value, jaxpr.outvars)),
            eqns=[new for old in jaxpr.eqns for new in self._equations(old)],
        )

    def _equations(self, old: Any) -> list[Any]:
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
            if not isinstance(stated, NamedSharding) or not stated.mesh.explicit_axes:
                return [new]
            # What the model stated of an Explicit type becomes a constraint.
            spec, free = less(stated.spec, self._names), core.Var(outputs[0].aval)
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
