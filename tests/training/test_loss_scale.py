import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from models import mlp_batches, mlp_loss, mlp_params, train
from replicas import agreed, assert_close, assert_same_bits, several_devices

import gradreduce as gr

pytestmark = several_devices
Reducer = gr.DistributedGradReducer
CLEAN, OVERFLOW = np.ones(8), np.r_[np.ones(7), np.inf]


def linear(w, x):
    return w * x.sum()


def test_the_dynamic_scale_follows_its_rule():
    step = gr.TrainStep(linear, optax.sgd(1), loss_scale=gr.DynamicLossScale(8, 4, window=2))
    batches = [CLEAN, OVERFLOW, CLEAN, CLEAN, OVERFLOW, OVERFLOW, OVERFLOW, CLEAN, CLEAN]
    state, history = train(step, step.init(0.0), batches)
    assert [float(m.loss_scale) for m in history] == [8, 2, 2, 8, 2, 1, 1, 1, 4]
    assert [bool(m.skipped) for m in history] == [batch is OVERFLOW for batch in batches]
    assert step.params(state) == -5
    agreed(state.loss_scale)


@pytest.mark.parametrize(("loss_scale", "expected"), [(None, 0), (2.0**14, -1e-8)])
def test_scaling_saves_float16_gradients(loss_scale, expected):
    def loss(w, x):
        return jnp.sum(w.astype(jnp.float16) * x.astype(jnp.float16)).astype(jnp.float32) * 1e-8

    step = gr.TrainStep(loss, optax.sgd(1), loss_scale=loss_scale)
    state, metrics = step(step.init(0.0), CLEAN)
    assert step.params(state) == pytest.approx(expected, rel=1e-3, abs=0)
    assert metrics.loss_scale == (loss_scale or 1)


@pytest.mark.slow
def test_compressors_see_unscaled_gradients():
    results = []
    for loss_scale in (None, 1024):
        reducer = Reducer(compression=gr.compression.TwoBit(0.05))
        step = gr.TrainStep(mlp_loss, optax.sgd(0.1), reducer, loss_scale=loss_scale)
        results.append(step.params(train(step, step.init(mlp_params()), mlp_batches(3))[0]))
    assert_close(*results)


@pytest.mark.parametrize("steps", [1, 2])
@pytest.mark.parametrize("spoilt", ["shared", "own"])
def test_one_replicas_overflow_rolls_everything_back(spoilt, steps):
    def loss(params, batch, model_state):
        value = sum(jnp.sum(params[name] * batch[name]) for name in params)
        return value, model_state + jnp.isinf(value)

    names = ("shared", "other", "own")
    reducer = Reducer(
        compression="2bit", accumulation_steps=steps, allreduce_filter=lambda p, _: "own" not in p
    )
    step = gr.TrainStep(loss, optax.adam(0.1), reducer, loss_scale="dynamic")
    clean = dict.fromkeys(names, 0.7 * CLEAN)
    state = step.init(dict.fromkeys(names, np.ones(3, np.float32)), model_state=0.0)
    state, _ = train(step, state, [clean] * steps)

    def kept(state):
        optimizer = state.opt_state
        held = state.params, optimizer.inner, optimizer.reducer.compressor, state.model_state
        return jax.tree.map(np.array, held)

    before = kept(state)
    state, history = train(step, state, [{**clean, spoilt: OVERFLOW}] + [clean] * (steps - 1))
    assert [bool(m.skipped) for m in history] == [False] * (steps - 1) + [True]
    assert_same_bits(kept(state), before)
    assert agreed(state.loss_scale.scale) == 2**14
    state, history = train(step, state, [clean] * steps)
    assert not history[-1].skipped
    assert (step.params(state)["shared"] < before[0]["shared"][0]).all()


@pytest.mark.parametrize("steps", [1, 2])
def test_skipped_windows_do_not_use_up_the_warm_up(steps):
    reducer = Reducer(compression="2bit", warmup_steps=1, accumulation_steps=steps)
    step = gr.TrainStep(linear, optax.sgd(1), reducer, loss_scale="dynamic")
    state, _ = train(step, step.init(0.0), [OVERFLOW] * steps + [CLEAN / 8] * 2 * steps)
    assert step.params(state) == -0.125  # The second clean window is below the threshold.


@pytest.mark.parametrize("ends", ["in full", pytest.param("flushed", marks=pytest.mark.slow)])
def test_model_state_goes_back_to_before_a_skipped_window(ends):
    def loss(w, x, model_state):
        return linear(w, x), model_state + 1

    reducer = Reducer(accumulation_steps=2 if ends == "in full" else 3)
    step = gr.TrainStep(loss, optax.sgd(1), reducer, loss_scale=8)
    state, seen = step.init(0.0, model_state=0.0), []
    for window in ([CLEAN, CLEAN], [CLEAN, OVERFLOW], [OVERFLOW, CLEAN], [CLEAN, CLEAN]):
        state, _ = train(step, state, window)
        state = state if ends == "in full" else step.flush(state)
        seen.append(float(step.model_state(state)))
    assert seen == [2, 2, 2, 4]


def test_gradients_that_overflow_at_any_scale_are_warned_of():
    def loss(w, x):
        return jnp.sum(w.astype(jnp.float16) * x.astype(jnp.float16)).astype(jnp.float32) * 1e3

    step = gr.TrainStep(loss, optax.sgd(1), loss_scale=gr.DynamicLossScale(64))
    with warnings.catch_warnings(action="error"):
        state, history = train(step, step.init(0.0), [1e3 * CLEAN] * 10)
    assert history[-1].grad_norm == np.inf
    with pytest.warns(RuntimeWarning, match="loss scale of 1,") as caught:
        train(step, state, [1e3 * CLEAN] * 10)
    assert [warning.filename for warning in caught] == [train.__code__.co_filename]
