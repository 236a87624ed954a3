import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from frameworks import nnx_or_skip
from jax.sharding import PartitionSpec as P
from models import mlp_batches, mlp_loss, mlp_params, train_on_one_device
from replicas import MODES, agreed, assert_close, mesh_of, run

import gradreduce as gr

Reducer = gr.DistributedGradReducer


def updates_for(optimizer, grads, params=0.0, **extra):
    def steps(grads):
        def step(state, grad):
            updates, state = optimizer.update(grad, state, params, **extra)
            return state, updates

        return jax.lax.scan(step, optimizer.init(params), grads)[1]

    return agreed(run(steps, grads, mode="pmap"))


@pytest.mark.parametrize("mode", ["pmap", "checked", pytest.param("vmap", marks=pytest.mark.slow)])
def test_it_steps_once_a_window_as_one_device_would(mode):
    inner = optax.chain(optax.clip_by_global_norm(1), optax.adamw(optax.linear_schedule(0.1, 0, 4)))
    optimizer = gr.DistributedOptimizer(inner, Reducer(accumulation_steps=2))

    def train(batches):
        def step(carry, batch):
            params, state = carry
            grads = jax.grad(mlp_loss)(gr.per_replica(params, "data"), batch)
            updates, state = optimizer.update(grads, state, params)
            return (optax.apply_updates(params, updates), state), None

        return jax.lax.scan(step, (mlp_params(), optimizer.init(mlp_params())), batches)[0][0]

    batches = mlp_batches(3)
    split = jax.tree.map(
        lambda *xs: np.reshape(xs, (6, 3, 4, *xs[0].shape[1:])).swapaxes(0, 1), *batches
    )
    expected, _ = train_on_one_device(mlp_loss, inner, mlp_params(), batches)
    assert_close(agreed(run(train, split, mode=mode)), expected, atol=1e-5)


def test_replicated_parameters_stay_replicated_under_checked_shard_map():
    reducer = Reducer(compression="2bit", accumulation_steps=2)
    optimizer = gr.DistributedOptimizer(optax.sgd(1, momentum=0.5), reducer)
    state = optimizer.init(jnp.zeros(()))
    specs = state._replace(reducer=P("data"), inner=P())
    state = state._replace(reducer=gr.replicate(state.reducer))

    @jax.jit
    @jax.shard_map(mesh=mesh_of(8), in_specs=(P(), specs, P("data")), out_specs=(P(), specs))
    def step(w, state, x):
        updates, state = optimizer.update(x[0], state, w)
        return w + updates, state

    w = jnp.zeros(())
    for _ in range(4):
        w, state = step(w, state, np.full(8, 0.5, np.float32))
    assert w == -1.25


def test_apply_if_finite_inside_skips_on_all_replicas():
    optimizer = gr.DistributedOptimizer(optax.apply_if_finite(optax.sgd(1), 3))
    assert updates_for(optimizer, np.float32([[1, np.nan, 2], [3, 1, 4]])).tolist() == [-2, 0, -3]


def test_weight_goes_to_the_reducer_and_other_arguments_inside():
    def update(grads, state, params, *, gain):
        return gain * grads, state

    inner = optax.GradientTransformationExtraArgs(lambda _: (), update)
    optimizer = gr.DistributedOptimizer(inner)
    updates = run(
        lambda g, w: optimizer.update(g, optimizer.init(g), weight=w, gain=10)[0],
        np.float32([4, 0]),
        np.float32([1, 3]),
    )
    assert agreed(updates) == 10


@pytest.mark.parametrize(("steps", "compression"), [(1, "none"), (1, "topk"), (2, "none")])
def test_rows_are_made_dense(steps, compression):
    reducer = Reducer(accumulation_steps=steps, compression=compression)
    rows = gr.RowTensor(np.int32([[[0], [0]], [[2], [2]]]), np.ones((2, 2, 1), np.float32), (3,))
    updates = updates_for(gr.DistributedOptimizer(optax.sgd(1), reducer), rows, jnp.zeros(3))
    assert updates[1].tolist() == [-0.5, 0, -0.5]


def shared_update(inner, option="allreduce_filter", mode="pmap", **extra):
    mask = {"shared": option == "allreduce_filter", "own": option == "ps_parameters"}
    optimizer = gr.DistributedOptimizer(inner, Reducer(**{option: mask}))
    grads = {"shared": np.float32([3, 3]), "own": np.float32([0, 4])}
    return run(
        lambda g: optimizer.update(g, optimizer.init(g), **extra)[0]["shared"], grads, mode=mode
    )


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("option", ["allreduce_filter", "ps_parameters"])
def test_local_gradients_may_not_reach_shared_parameters(option, mode):
    with pytest.raises(ValueError, match=r"mixes leaves.*params\['own'\]"):
        shared_update(optax.clip_by_global_norm(1), option, mode)


@pytest.mark.parametrize("mode", MODES)
def test_an_optimizer_may_mix_leaves_through_a_collective(mode):
    def update(grads, state, params, *, gain):
        total = jax.lax.psum(grads["own"], "data")
        return jax.tree.map(lambda x: gain * x / total, grads), state

    inner = optax.GradientTransformationExtraArgs(lambda _: (), update)
    assert agreed(shared_update(inner, mode=mode, gain=8)) == 6


def test_nnx_optimizer_carries_the_reducers_state():
    nnx = nnx_or_skip()
    model = nnx.Linear(1, 1, use_bias=False, kernel_init=nnx.initializers.zeros, rngs=nnx.Rngs(0))
    reducer = Reducer(compression="2bit", accumulation_steps=2)
    optimizer = nnx.Optimizer(model, gr.DistributedOptimizer(optax.sgd(1), reducer), wrt=nnx.Param)
    graph, start = nnx.split((model, optimizer))

    def train(x):
        def step(state, _):
            model, optimizer = nnx.merge(graph, state)
            optimizer.update(model, nnx.grad(lambda model: model(x).sum())(model))
            return nnx.state((model, optimizer)), model.kernel[0, 0]

        return jax.lax.scan(step, start, length=4)[1]

    kernels = run(train, np.full((2, 1), 0.375, np.float32), mode="pmap")
    assert agreed(kernels).tolist() == [0, 0, 0, -0.5]


def test_params_may_hold_more_than_arrays():
    optimizer = gr.DistributedOptimizer(optax.sgd(1))

    def update(grad):
        return optimizer.update(grad, optimizer.init(grad), {"activation": jnp.tanh})[0]

    assert agreed(run(update, np.float32([1, 3]))) == -2
