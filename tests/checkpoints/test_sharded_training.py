"""Training goes on from a checkpoint under another mesh, with other shardings."""

import jax
import numpy as np
import optax
import pytest
from jax.sharding import AxisType
from models import mlp_batches, mlp_loss, mlp_params, train, train_on_one_device
from replicas import assert_close, assert_same_bits, devices, several_devices

import gradreduce as gr

pytestmark = [several_devices, pytest.mark.slow]

OPTIMIZER = optax.chain(optax.clip_by_global_norm(1.0), optax.adam(0.01))
REPLICATED, FSDP, TENSOR = jax.P(), jax.P("data"), jax.P(None, "model")


def placed(shape, spec):
    kinds = AxisType.Auto, AxisType.Auto
    mesh = jax.make_mesh(shape, ("data", "model"), kinds, devices=devices(np.prod(shape)))
    specs = {"hidden": spec, "bias": jax.P(), "out": jax.P()}
    shardings = {name: jax.NamedSharding(mesh, x) for name, x in specs.items()}
    return mesh, jax.device_put(mlp_params(), shardings)


def started(shape, spec, shard_optimizer=False, **options):
    mesh, params = placed(shape, spec)
    reducer = gr.DistributedGradReducer(**options)
    step = gr.TrainStep(mlp_loss, OPTIMIZER, reducer, mesh=mesh, shard_optimizer=shard_optimizer)
    return step, step.init(params)


def test_a_run_that_changes_layout_at_each_step_equals_one_device(tmp_path):
    layouts = [((4, 1), FSDP), ((2, 4), TENSOR, True), ((3, 1), REPLICATED), ((4, 1), FSDP)]
    batches = mlp_batches(len(layouts))
    for number, (layout, batch) in enumerate(zip(layouts, batches, strict=True)):
        step, state = started(*layout)
        state, _ = step(gr.restore_checkpoint(tmp_path, state) if number else state, batch)
        gr.save_checkpoint(tmp_path, state, number, keep=1)
    expected, _ = train_on_one_device(mlp_loss, OPTIMIZER, mlp_params(), batches)
    assert_close(gr.restore_params(tmp_path), expected, atol=1e-5)


def test_residuals_and_a_window_follow_their_shards_to_another_mesh(tmp_path):
    options = {"compression": {"type": "powersgd", "rank": 1}, "accumulation_steps": 2}
    step, state = started((4, 2), TENSOR, **options)
    state, _ = train(step, state, mlp_batches(3))
    gr.save_checkpoint(tmp_path, state, 3)
    assert_same_bits(gr.restore_checkpoint(tmp_path, state), state)
    step, like = started((2, 1), FSDP, **options)
    restored = gr.restore_checkpoint(tmp_path, like)

    def unsent(state):
        reducer = jax.device_get(state.opt_state.reducer)
        return reducer.compressor["['hidden']"]["residual"], reducer.accumulated

    expected = jax.tree.map(lambda x: np.stack([x.mean(0)] * 2), unsent(state))
    assert_close(unsent(restored), expected)
    assert np.abs(expected[0]).max() > 0.01
    assert np.isfinite(step(restored, mlp_batches(1)[0])[1].grad_norm)


def test_a_plain_jit_step_continues_bit_for_bit_and_moves(tmp_path):
    def start(shape, spec):
        mesh, params = placed(shape, spec)
        grad_fn = gr.value_and_grad(
            mlp_loss, gr.DistributedGradReducer(compression="2bit"), mesh=mesh
        )

        @jax.jit
        def step(carry, batch):
            (loss, grads), reducer = grad_fn.update(carry[2], carry[0], batch)
            updates, adam = OPTIMIZER.update(grads, carry[1])
            return (optax.apply_updates(carry[0], updates), adam, reducer), loss

        return step, (params, OPTIMIZER.init(params), grad_fn.init(params))

    (step, fresh), batches = start((4, 2), TENSOR), mlp_batches(4)
    saved, _ = train(step, fresh, batches[:2])
    gr.save_checkpoint(tmp_path, saved, 2)
    resumed = gr.restore_checkpoint(tmp_path, fresh)
    assert_same_bits(train(step, resumed, batches[2:])[0], train(step, saved, batches[2:])[0])
    moved = gr.restore_checkpoint(tmp_path, start((2, 1), FSDP)[1])
    assert_same_bits(moved[:2], saved[:2])
    assert moved[0]["hidden"].sharding.shard_shape((20, 24)) == (10, 24)
    residuals = jax.device_get((moved[2].reducer.compressor, saved[2].reducer.compressor))
    assert_close(*jax.tree.map(lambda x: x.mean(0), residuals))
