"""Makes a `TrainStep`'s first state from the arguments of `init`, as rank 0 has them."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from gradreduce import cluster
from gradreduce.core.axis import Axis
from gradreduce.core.paths import PyTree, by_path
from gradreduce.reducer import DistributedGradReducer, keeps_state
from gradreduce.sparse import sparse_value_and_grad
from gradreduce.training._agreement import check_agreement
from gradreduce.training._feeding import Feeder
from gradreduce.training._layout import StoredState, plan_layout, slow_axes
from gradreduce.training._local_steps import Rounds
from gradreduce.training._loss_scale import NO_SCALING, first_scale
from gradreduce.training._mesh import Layout, mesh_context, named_in, sharding_of
from gradreduce.training._optimizer import OptimizerState
from gradreduce.training._partition import Frozen, first_difference, without
from gradreduce.training._replica_step import REDUCER, Loss, Step
from gradreduce.training._replicas import dtype_of, from_each_device, on_one_device, to_host
from gradreduce.training._sites import plan_sites
from gradreduce.training._state import TrainState, WindowLoss, with_reducer
from gradreduce.training._update import Update

# Where each part of a `Start` goes in the state.
_PLACES = (".params", ".frozen", ".model_state", ".key", ".opt_state.inner")


class Start(NamedTuple):
    params: PyTree
    frozen: Frozen
    model_state: PyTree
    key: Array | None
    opt_state: PyTree


def first_state(
    feeder: Feeder,
    loss: Loss,
    update: Update,
    reducer: DistributedGradReducer,
    rounds: Rounds | None,
    start: Start,
    example_batch: PyTree,
    shard_optimizer: bool,
) -> TrainState:
    grid, one_replica = feeder.job, functools.partial(_one_replica, loss, update, rounds)
    with mesh_context(None):
        shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(np.shape(x), dtype_of(x)), start)
        given = {
            place + path: spec
            for place, part in zip(_PLACES, start._replace(opt_state=None), strict=True)
            for path, spec in feeder.kept_specs(part, place[1:]).items()
        }
        trace = jax.make_jaxpr(
            one_replica, axis_env=list(grid.mesh.shape.items()), return_shape=True
        )
        state: TrainState = trace(shapes._replace(opt_state=None))[1]
        leaves: Iterable[Any] = jax.tree.leaves(start)
        if feeder.spans_processes:
            settings: dict[str, Any] = {"loss_scale": update.loss_scale}
            settings["shard_optimizer"] = shard_optimizer
            settings["local steps"] = rounds and (rounds.options.every, rounds.sites)
            described = {name: repr(x) for name, x in settings.items()} | shapes._asdict()
            described |= {"params": None, "optimizer": state.opt_state.inner}
            described["outer"] = state.round and state.round.outer
            described["shardings"] = {path: repr(spec) for path, spec in given.items()}
            check_agreement(shapes.params, reducer, name="params")
            check_agreement(described, name="TrainStep")
            leaves = _from_rank_zero(start)
        if start.opt_state is not None:
            _check_opt_state(shapes.opt_state, state.opt_state.inner)

        slow = rounds.sites if rounds else slow_axes(reducer, shapes.params)
        reducer = rounds.within_site if rounds else reducer
        layout = plan_layout(grid, state, given, slow, shard_optimizer)
        layout = dataclasses.replace(layout, window_steps=reducer.accumulation_steps)
        like = _grads_like(feeder, loss, reducer, shapes.params, example_batch, layout)
        step = Step(loss, reducer, update, StoredState(grid, layout))
        shards = step.shards(shapes.params).with_state_for(like)
        layout, spread = plan_sites(grid, rounds, shards.recorded_in(layout, REDUCER), state)
        stored, specs = StoredState(grid, layout), dict(layout.specs)
        # The arguments are copied to each replica, even those that will belong to a site.
        given_as = StoredState(grid, dataclasses.replace(layout, sites=()))
        paths = [
            place + path
            for place, part in zip(_PLACES, start, strict=True)
            for path in by_path(part)
        ]
        copies = [feeder.stored(x, specs.get(path)) for path, x in zip(paths, leaves, strict=True)]
        whole = jax.eval_shape(spread, state._replace(layout=layout))
        out_specs = stored.specs(with_reducer(whole, shards.first_specs(like)))

    def init(start: Start) -> TrainState:
        whole = Start._make(map(given_as.without_replica_axis, start, _PLACES))
        axes = stored.replica_axes(state)
        # vmap adds the replica axis, and binds it for an optimizer whose init has collectives.
        first = grid.vmap(one_replica, (None,), axes)(whole)._replace(layout=layout)
        return with_reducer(spread(first), shards.first_state(like))

    with mesh_context(grid.mesh):
        arguments = feeder.to_job(jax.tree.unflatten(jax.tree.structure(start), copies))
        first: TrainState = feeder.from_job(grid.jit(init, out_specs, donates=True)(arguments))
    return first


def _one_replica(loss: Loss, update: Update, rounds: Rounds | None, start: Start) -> TrainState:
    """The first state without the replica axis and without the reducer's part."""
    inner = update.optimizer.init(start.params) if start.opt_state is None else start.opt_state
    no_loss = WindowLoss(jnp.zeros(()), jnp.zeros(()))
    layout = Layout(local=update.local, unsent=update.traits.frozen)
    state = TrainState(
        params=start.params,
        frozen=start.frozen,
        opt_state=OptimizerState._make([None, inner]),
        model_state=start.model_state,
        key=start.key,
        loss_scale=None if update.loss_scale is None else first_scale(update.loss_scale),
        step=jnp.int32(0),
        weighted=None if loss.weight_fn is None else (),
        window_loss=no_loss if update.accumulates and update.traits.reads_value else None,
        layout=layout,
        window_start=start.model_state if update.can_undo_window else None,
    )
    if rounds is not None:
        own = without(start.params, update.traits.never_averaged)
        state = state._replace(
            loss_scale=None if update.loss_scale is NO_SCALING else state.loss_scale,
            layout=dataclasses.replace(layout, sites=rounds.sites),
            site_params=own,
            site_model_state=start.model_state,
            round=rounds.first(own, None),
        )

    def strongly_typed(x: Any) -> Array:
        # A weak type would become strong in the first step, and the second would compile again.
        array = jnp.asarray(x)
        return jnp.asarray(array, array.dtype) if jax.typeof(array).weak_type else array

    typed: TrainState = jax.tree.map(strongly_typed, state)
    return typed


def _check_opt_state(given: PyTree, expected: PyTree) -> None:
    if difference := first_difference(given, expected, "opt_state"):
        place, has, needs = difference
        raise ValueError(
            f"{place} is {has}, but this optimizer's init makes it {needs}. Pass the state of the "
            f"same optimizer for the same parameters, without a replica axis. Of a local leaf, "
            f"pass one replica's."
        )


def _grads_like(
    feeder: Feeder,
    loss: Loss,
    reducer: DistributedGradReducer,
    params: PyTree,
    example_batch: PyTree,
    layout: Layout,
) -> PyTree:
    """The shapes of the gradients that the reducer will get."""
    if loss.rows is not None and example_batch is not None:
        parts = feeder.split(example_batch)
        own = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[1:], x.dtype), parts)
        params = jax.eval_shape(sparse_value_and_grad(lambda *_: 0.0, loss.rows), params, own)[1]
    elif loss.rows is not None and keeps_state(reducer, without(params, layout.unsent)):
        raise ValueError(
            "With rows=, the reducer's state depends on the number of ids in a batch. "
            "Pass example_batch= to init."
        )
    return without(params, layout.unsent)


def _from_rank_zero(tree: PyTree) -> Iterator[Array]:
    """Rank 0's leaves, sent from device to device and one at a time, to need little memory."""
    owner = int(cluster.allgather_text(str(jax.process_index()), "TrainStep.init")[0])
    everywhere = NamedSharding(Mesh(np.array(jax.devices()), ("device",)), P())
    for x in jax.tree.leaves(tree):
        sharding = sharding_of(x)
        is_split = sharding is not None and bool(named_in(sharding.spec))
        if is_split and not x.is_fully_addressable:
            yield (sent := _broadcast(sharding, owner)(x))
        else:
            own = on_one_device(x) if isinstance(x, Array) else to_host(x)
            sent = _broadcast(everywhere, owner)(from_each_device(own, np.shape(x), everywhere))
            received = sent.addressable_data(0)
            yield jax.device_put(received, sharding) if is_split else received
        jax.block_until_ready(sent)


@functools.cache
def _broadcast(sharding: NamedSharding, process: int) -> Callable[[Array], Array]:
    """Along the axes that do not split an array, gives all devices the shard of `process`."""
    mesh: Any = sharding.mesh
    names = tuple(name for name in mesh.axis_names if name not in named_in(sharding.spec))
    if not names:
        return lambda x: x
    places = (i for i, x in np.ndenumerate(mesh.devices) if x.process_index == process)
    at = dict(zip(mesh.axis_names, next(places, (0,) * len(mesh.axis_names)), strict=True))
    root = int(np.ravel_multi_index([at[x] for x in names], [mesh.shape[x] for x in names]))
    mapped = jax.shard_map(
        lambda x: Axis.bind(names).broadcast(x, root),
        mesh=mesh,
        in_specs=sharding.spec,
        out_specs=sharding.spec,
        check_vma=False,
    )
    return jax.jit(mapped, out_shardings=sharding)
