"""Reduced gradients inside plain `jax.jit`, on global arrays."""

import functools
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental.custom_partitioning import ArrayMapping, SdyShardingRule, custom_partitioning
from jax.sharding import Mesh, NamedSharding, Sharding
from jax.sharding import PartitionSpec as P

from gradreduce.compression import Compression
from gradreduce.core.axis import Axis, axis_names
from gradreduce.core.checks import refuse_live_modules
from gradreduce.core.dtypes import widen
from gradreduce.core.placement import declare
from gradreduce.core.row_tensor import refuse_narrowing
from gradreduce.reducer import (
    DistributedGradReducer,
    ReducerState,
    keeps_state,
    ready_order,
    reduce_window,
    treatments,
)
from gradreduce.training._each_replica import EachReplica
from gradreduce.training._gradient import checked_outputs, differentiate
from gradreduce.training._mesh import (
    Grid,
    Layout,
    Shards,
    Specs,
    check_axes,
    less,
    sharding_of,
    split_specs,
    unstacked,
)
from gradreduce.training._optimizer import check_reducer
from gradreduce.training._partition import (
    average,
    by_path,
    call_with_shared,
    changes,
    combine,
    freeze,
    is_live_module,
    map_by_path,
    own_copy,
    partition,
)
from gradreduce.training._replicas import within


class GradState(NamedTuple):
    """A reducer's state for all replicas. `reducer.is_boundary` takes it as it is."""

    reducer: ReducerState  # with a leading replica axis
    layout: Layout

    @property
    def windows(self) -> Array:
        return self.reducer.windows

    @property
    def micro_step(self) -> Array:
        return self.reducer.micro_step


declare.register(GradState, lambda state: state._replace(reducer=declare(state.reducer)))


def value_and_grad(
    loss_fn: Callable[..., Any],
    reducer: DistributedGradReducer,
    *,
    mesh: Mesh | None = None,
    has_aux: bool = False,
) -> "GradFunction":
    """`jax.value_and_grad` for a step under `jax.jit` on a mesh, with gradients sent by `reducer`.

    Call the result as `loss, grads = grad_fn(params, batch, *shared)`. For a reducer that keeps
    state, make `state = grad_fn.init(params)` outside jit, and call
    `(loss, grads), state = grad_fn.update(state, params, batch, *shared)`.

    The batch is cut along its first axis over the reducer's axes, and `shared` goes whole to every
    replica. The loss is the replicas' mean, and the gradients are sharded as the parameters are.

    Args:
        loss_fn: `loss_fn(params, batch, *shared)`, the mean loss on one replica's part. `params`
            may be any pytree, an Equinox module or a Flax NNX module.
        reducer: Its `axis_name` gives the mesh axes that span the replicas.
        mesh: By default the one from `jax.set_mesh`, or else the arguments'.
        has_aux: Whether the loss returns `(loss, aux)`. `aux` comes back stacked by replica.

    >>> mesh = jax.make_mesh((4, 2), ("data", "model"))
    >>> reducer = gr.DistributedGradReducer("data", compression="bf16")
    >>> grad_fn = gr.value_and_grad(lambda w, x: jnp.mean(w * x), reducer, mesh=mesh)
    >>> loss, grad = jax.jit(grad_fn)(2.0, jnp.arange(8.0))
    >>> float(loss), float(grad)
    (7.0, 3.5)
    """
    return GradFunction(loss_fn, reducer, mesh, has_aux)


class GradFunction:
    """What `value_and_grad` returns."""

    def __init__(
        self, loss_fn: Any, reducer: DistributedGradReducer, mesh: Mesh | None, has_aux: bool
    ) -> None:
        if not callable(loss_fn):
            raise TypeError(f"loss_fn must be a function of the batch; got {loss_fn!r}.")
        check_reducer(reducer)
        if mesh is not None:
            check_axes(reducer.axis_name, mesh)
        self._loss_fn, self._reducer, self._mesh, self._has_aux = loss_fn, reducer, mesh, has_aux

    def __call__(self, params: Any, batch: Any, *shared: Any) -> tuple[Any, Any]:
        """The loss and the reduced gradients, for a reducer that keeps no state."""
        value, grads = self._run(None, params, batch, shared)[0]
        return value, grads

    def init(self, params: Any) -> GradState:
        """The reducer's first state. Call it on placed arrays: jit hides Auto axes' shardings."""
        trained = partition(_Model(params).params)[0]
        self._is_exact(trained)
        grid, specs = self._grid(trained), split_specs(trained)
        state_specs, per_shard, make = Shards(grid, self._reducer, specs).plan_state(
            trained, ".reducer"
        )
        specs = {f".params{path}": spec for path, spec in specs.items()} | state_specs
        with within(grid.mesh):
            return GradState(jax.jit(make)(), Layout(tuple(specs.items()), per_shard=per_shard))

    def update(
        self, state: GradState, params: Any, batch: Any, *shared: Any
    ) -> tuple[tuple[Any, Any], GradState]:
        """`((loss, grads), next_state)`, for any reducer.

        Until a window ends the gradients are zeros: see `reducer.is_boundary(next_state)`.
        """
        if not isinstance(state, GradState):
            raise TypeError(
                f"state must come from grad_fn.init(params); got {type(state).__name__}."
            )
        return self._run(state, params, batch, shared)

    def _run(self, state: Any, params: Any, batch: Any, shared: Any) -> tuple[Any, Any]:
        model = _Model(params)
        trained, frozen = partition(model.params)
        for path, x in by_path((batch, shared)).items():
            refuse_narrowing(x, f"(batch, shared){path}")
        arguments = state, trained, frozen, model.rest, batch, freeze(shared)
        grid = self._grid(arguments)
        is_traced = any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(trained))
        specs: Specs | None = split_specs(trained)
        if state is not None and (grid.mesh.auto_axes or not is_traced):
            specs = state.layout.within(".params")
        elif is_traced and grid.mesh.auto_axes and not grid.mesh.explicit_axes:
            specs = None
        traced = functools.partial(self._traced, grid, model.merged, specs)
        with within(grid.mesh):
            value, grads, changed, state = (traced if is_traced else jax.jit(traced))(*arguments)
        model.update(changed)
        return (value, grads), state

    def _traced(
        self, grid: Grid, merged: Any, specs: Specs | None, state: Any, trained: Any, *others: Any
    ) -> tuple[Any, ...]:
        frozen, rest, batch, shared = others
        is_exact, reducer = self._is_exact(trained), self._reducer
        if state is None and (keeps_state(reducer, trained) or reducer.warmup_steps):
            raise ValueError(
                f"{reducer!r} keeps state from step to step, which grad_fn(params, batch) cannot "
                f"carry. Make state = grad_fn.init(params), and call "
                f"(loss, grads), state = grad_fn.update(state, params, batch)."
            )
        batch = map_by_path(functools.partial(_cut, grid), batch, "batch")
        args = trained, batch, frozen, rest, shared
        is_stacked = False, jax.tree.map(lambda x: x.ndim > 0, batch), False, False, False
        loss_fn, shards = functools.partial(self._loss, merged), Shards(grid, reducer, specs or {})
        if is_exact:
            reduced, (losses, changed, aux) = self._exact(grid, loss_fn, args, is_stacked)
            state = None if state is None else _exchange(shards, None, state)[1]
        else:
            gradient = functools.partial(self._gradient, loss_fn, 1.0)
            grads, (losses, changed, aux) = EachReplica(grid, gradient, args, is_stacked)(*args)
            if state is None:
                reduced = _exchange_once(shards, grads, trained, is_known=specs is not None)
            else:
                reduced, state = _exchange(shards, grads, state)

        def placed(path: str, grad: Array) -> Any:
            if path not in shards.specs and not grid.mesh.explicit_axes:
                # The compiler carries the parameter's sharding over, then drops the choice.
                return jax.lax.select(jnp.ones(grad.shape, bool), grad, leaves[path])
            return grid.constrained(grad, shards.specs.get(path, P()))

        if changed:
            mean = grid.blockwise(
                lambda x: average(unstacked(x), None, Axis.bind(grid.names)), (P(grid.names),), P()
            )
            changed = mean(changed)
        leaves, loss = by_path(trained), jnp.mean(widen(losses))
        return (loss, aux) if self._has_aux else loss, map_by_path(placed, reduced), changed, state

    def _exact(self, grid: Grid, loss_fn: Any, args: Any, is_stacked: Any) -> tuple[Any, Any]:
        """An uncompressed sum is left to the compiler, which is then as free as under plain jit."""
        share = 1 / (self._reducer.degree or grid.replicas) if self._reducer.mean else 1.0
        forward = EachReplica(grid, loss_fn, args, is_stacked)
        if not forward.is_differentiable:
            gradient = functools.partial(self._gradient, loss_fn, share)
            grads, outputs = EachReplica(grid, gradient, args, is_stacked)(*args)
            return jax.tree.map(lambda x: jnp.sum(x, 0, x.dtype), grads), outputs

        def total(trained: Any) -> tuple[Array, Any]:
            outputs = forward(trained, *args[1:], keeps_apart=bool(grid.mesh.explicit_axes))
            return jnp.sum(widen(outputs[0])) * share, outputs

        with jax.named_scope("gradient"):
            grads, outputs = jax.grad(total, has_aux=True)(args[0])
        return grads, outputs

    def _gradient(self, loss_fn: Any, seed: float, trained: Any, *others: Any) -> Any:
        axis = Axis.bind(self._reducer.axis_name)
        return differentiate(lambda trained: loss_fn(trained, *others), trained, axis, seed=seed)

    def _loss(
        self, merged: Any, trained: Any, batch: Any, frozen: Any, rest: Any, shared: Any
    ) -> tuple[Array, Any, Any]:
        """One replica's `(loss, changes to a live module, aux)`."""
        axis = Axis.bind(self._reducer.axis_name)
        model, changed = merged(combine(trained, frozen), own_copy(rest, axis))
        result = call_with_shared(self._loss_fn, model, batch, shared=shared, axis=axis)
        outputs = checked_outputs(result, ["loss", "aux"] if self._has_aux else ["loss"])
        return outputs["loss"], changed(), outputs.get("aux")

    def _is_exact(self, trained: Any) -> bool:
        sent = treatments(self._reducer, trained)
        if not sent:
            raise ValueError("params holds no float array, so there is nothing to differentiate.")
        for path, treatment in sent.items():
            if treatment is None:
                raise ValueError(
                    f"The reducer keeps params{path} local, but a global array is the same for "
                    f"all replicas. Pass it among the shared arguments, or use gr.TrainStep."
                )
        is_plain = set(sent.values()) == {repr(Compression.none)}
        return is_plain and self._reducer.accumulation_steps == 1

    def _grid(self, arguments: Any) -> Grid:
        context = jax.sharding.get_abstract_mesh()
        if context.manual_axes:
            raise ValueError(
                "gr.value_and_grad works on global arrays, under jax.jit. Inside pmap or "
                "shard_map, use jax.value_and_grad(reducer.wrap(loss_fn))."
            )
        placed = (x.mesh for x in map(sharding_of, jax.tree.leaves(arguments)) if x is not None)
        mesh = self._mesh or (next(placed, None) if context.empty else context)
        if mesh is None:
            raise ValueError("There is no mesh here. Pass mesh=, or call jax.set_mesh(mesh).")
        check_axes(self._reducer.axis_name, mesh)
        return Grid(mesh, axis_names(self._reducer.axis_name))


class _Model:
    """Splits a live Flax NNX module, and writes back what the loss changed. Others pass as is."""

    def __init__(self, model: Any) -> None:
        self._live, self.params, self.rest = None, model, None
        if is_live_module(model):
            self._live, self._nnx = model, sys.modules["flax.nnx"]
            self._graph, self.params, self.rest = self._nnx.split(model, self._nnx.Param, ...)
        refuse_live_modules(self.params, "params")

    def merged(self, params: Any, rest: Any) -> tuple[Any, Callable[[], dict[str, Array]]]:
        """The model for the loss, and a function that then tells what has changed in it."""
        if self._live is None:
            return params, dict
        nnx, before = self._nnx, by_path(rest)
        model = nnx.merge(self._graph, params, rest, copy=True)

        def changed() -> dict[str, Array]:
            after = changes(nnx.split(model, nnx.Param, ...)[2], before)
            if added := after.keys() - before.keys():
                raise TypeError(
                    f"The loss added {min(added)} to the module, which would be lost. Return it "
                    f"as an auxiliary output, and remove it with nnx.pop."
                )
            return after

        return model, changed

    def update(self, changed: dict[str, Array]) -> None:
        if changed:
            self._nnx.update(
                self._live, map_by_path(lambda path, x: changed.get(path, x), self.rest)
            )


def _cut(grid: Grid, path: str, x: Any) -> Any:
    x = jnp.asarray(x)
    if x.ndim and (not len(x) or len(x) % grid.replicas):
        raise ValueError(
            f"{path} has {len(x)} examples, which do not divide among {grid.replicas} replicas. "
            f"Use a multiple of {grid.replicas}, and pass anything else after the batch."
        )
    if not x.ndim:
        return x
    rest = less(P(*jax.typeof(x).sharding.spec[1:]), grid.names)
    parts = grid.replicas, len(x) // grid.replicas
    return grid.retyped(x, P(grid.names, *rest)).reshape(*parts, *x.shape[1:])


def _exchange(shards: Shards, grads: Any, state: GradState) -> tuple[Any, GradState]:
    if state.windows.shape != (shards.grid.replicas,):
        raise ValueError(
            f"The state was made for another number of replicas than this mesh's "
            f"{shards.grid.replicas}. Make it with grad_fn.init(params) on this mesh."
        )

    def reduce(state: ReducerState, grads: Any, **split: Any) -> Any:
        window = reduce_window(shards.reducer, grads, state, **split)
        return window.state, window.grads, None

    specs = (shards.stacked_specs(grads),)
    after, reduced, _ = shards.exchange(
        reduce, grads, state.reducer, state.layout, ".reducer", (grads,), specs, None
    )
    return reduced, state._replace(reducer=after)


def _exchange_once(shards: Shards, grads: Any, params: Any, is_known: bool) -> Any:
    """Reduces without state. Auto axes tell a parameter's sharding only while compiling."""
    grid, reducer, structure = shards.grid, shards.reducer, jax.tree.structure(params)
    like = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), params)
    order = ready_order(grads)

    def reduce(shards: Shards, blocks: Any) -> Any:
        own, options = unstacked(blocks), shards.options(like)
        return reduce_window(reducer, own, reducer.init(own), order=order, **options).grads

    if is_known or grid.mesh.size == 1:
        in_specs, out_specs = shards.stacked_specs(like), map_by_path(shards.outgoing, like)
        return grid.blockwise(functools.partial(reduce, shards), (in_specs,), out_specs)(grads)

    def partitioned(mesh: Mesh, operands: Any, _: Any) -> Any:
        mesh = grid.mesh if mesh.empty else mesh
        specs = [_spec_on(mesh, x.sharding, x.shape) for x in operands[1]]
        known = Shards(
            Grid(mesh, grid.names), reducer, dict(zip(by_path(like), specs, strict=True))
        )

        def on_blocks(grads: list[Array], _: Any) -> list[Array]:
            return jax.tree.leaves(reduce(known, jax.tree.unflatten(structure, grads)))

        def named(specs: Any) -> list[NamedSharding]:
            return [NamedSharding(mesh, spec) for spec in jax.tree.leaves(specs)]

        given = named(known.stacked_specs(like)), named(specs)
        return mesh, on_blocks, named(map_by_path(known.outgoing, like)), given

    dims = [[f"d{i}_{dim}" for dim in range(x.ndim)] for i, x in enumerate(jax.tree.leaves(like))]
    alike = tuple(ArrayMapping(*names) for names in dims)
    stacked = tuple(ArrayMapping("replica", *names) for names in dims)
    exchange: Any = custom_partitioning(lambda grads, _: [jnp.sum(x, 0, x.dtype) for x in grads])
    exchange.def_partition(partitioned, sharding_rule=SdyShardingRule(stacked + alike, alike))
    return jax.tree.unflatten(structure, exchange(jax.tree.leaves(grads), jax.tree.leaves(params)))


def _spec_on(mesh: Mesh, sharding: Sharding, shape: tuple[int, ...]) -> P:
    """`sharding` in terms of the axes of `mesh`, found from where each device's block starts."""
    if isinstance(sharding, NamedSharding):
        return sharding.spec
    blocks = sharding.devices_indices_map(shape)
    starts = {
        name: [x.start or 0 for x in blocks[np.take(mesh.devices, 1, axis).flat[0]]]
        for axis, name in enumerate(mesh.axis_names)
        if mesh.shape[name] > 1
    }
    return P(
        *(
            tuple(sorted((x for x in starts if starts[x][dim]), key=lambda x: -starts[x][dim]))
            or None
            for dim in range(len(shape))
        )
    )
