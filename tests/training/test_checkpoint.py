import json
import shutil
from pathlib import Path

import jax
import numpy as np
import optax
import pytest
from models import mlp_batches, mlp_loss, mlp_params, train
from replicas import assert_close, assert_same_bits, mesh_of
from user_compressors import RoundingWithResidual

import gradreduce as gr

Reducer = gr.DistributedGradReducer
VERSION_1 = Path(__file__).parents[1] / "checkpoints" / "version_1"


def noisy_loss(params, batch, key):
    return mlp_loss(params, batch) * jax.random.uniform(key)


def started(mesh=None, params=None, **options):
    step = gr.TrainStep(
        noisy_loss, optax.adam(0.01), Reducer(**options), loss_scale="dynamic", mesh=mesh
    )
    return step, step.init(params or mlp_params(), key=jax.random.key(0))


def residual(state):
    return np.asarray(state.opt_state.reducer.compressor["['hidden']"]["residual"])


@pytest.mark.parametrize(
    "compression",
    [
        "2bit",
        "powersgd",
        *(
            pytest.param(name, marks=pytest.mark.slow)
            for name in ("none", "fp16", "bf16", "int8", "1bit", "topk", RoundingWithResidual)
        ),
    ],
)
@pytest.mark.slow
def test_resuming_mid_window_continues_bit_for_bit(compression, tmp_path):
    step, state = started(compression=compression, accumulation_steps=2)
    batches = mlp_batches(10)
    state, _ = train(step, state, batches[:5])
    gr.save_checkpoint(tmp_path, state, 5)
    straight, _ = train(step, state, batches[5:])
    restored = gr.restore_checkpoint(tmp_path, step.init(mlp_params(), key=jax.random.key(1)))
    assert_same_bits(train(step, restored, batches[5:])[0], straight)


@pytest.mark.slow
def test_another_replica_count_keeps_the_mean_residual(tmp_path):
    step, state = started(compression="2bit", accumulation_steps=2)
    state, _ = train(step, state, mlp_batches(3))
    gr.save_checkpoint(tmp_path, state, 3)
    smaller, like = started(mesh_of(3), compression="2bit", accumulation_steps=2, bucket_bytes=0)
    restored = gr.restore_checkpoint(tmp_path, like)
    assert_close(residual(restored), np.stack([residual(state).mean(0)] * 3))
    assert_same_bits(smaller.params(restored), step.params(state))
    assert np.isfinite(smaller(restored, mlp_batches(1)[0])[1].loss)


def test_any_replicated_tree_can_be_saved(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    state = {
        **gr.replicate({"half": jax.numpy.bfloat16(1.5), "empty": np.ones((0, 2)), "on": True}),
        "keys": jax.random.split(jax.random.key(0), 8),
        "host": np.arange(8, dtype=np.int32),
    }
    assert gr.latest_checkpoint("run") is None
    for number in (1, 2, 10):
        gr.save_checkpoint("run", state, number, keep=2)
    assert gr.latest_checkpoint("run") == 10
    assert_same_bits(gr.restore_checkpoint("run", state, step=2), state)
    with pytest.raises(FileNotFoundError, match=r"no checkpoint 1; it holds \[2, 10\]"):
        gr.restore_checkpoint("run", state, step=1)
    with pytest.raises(FileExistsError, match="already holds checkpoint 10"):
        gr.save_checkpoint("run", state, 10)
    on_two = gr.replicate(jax.tree.map(lambda x: x[0], state), jax.devices()[:2])
    with pytest.raises(ValueError, match="cannot be merged"):
        gr.restore_checkpoint("run", on_two)
    with pytest.raises(ValueError, match=r"state\['new'\] is missing in the checkpoint"):
        gr.restore_checkpoint("run", {**state, "new": np.ones(8, np.float32)})
    with pytest.raises(ValueError, match=r"gr\.replicate"):
        gr.save_checkpoint("run", {**state, "step": 3}, 11)
    with pytest.raises(ValueError, match="would narrow to int32"):
        gr.save_checkpoint("run", {**state, "seen": np.arange(8) + 2**40}, 11)


def pinned_step():
    """One step and a half of this were saved as `VERSION_1`, from the batches in the test."""

    def loss(params, x, *, key, model_state):
        return (params["w"] * x).sum(), model_state + 1

    reducer = Reducer(compression="2bit", accumulation_steps=2)
    step = gr.TrainStep(loss, optax.sgd(1, momentum=0.5), reducer, loss_scale=4, mesh=mesh_of(2))
    params = {"w": np.zeros(2, np.float32), "ids": np.int32([7])}
    return step, step.init(params, key=jax.random.key(5), model_state=0)


PINNED_BATCH = np.float32([[0.75, -0.25], [0.125, -1]])


def test_format_version_1_still_opens():
    step, like = pinned_step()
    state = gr.restore_checkpoint(VERSION_1, like)
    reducer = state.opt_state.reducer
    assert_close(step.params(state), {"w": np.array([-0.25, 0.25]), "ids": np.array([7])})
    assert_close(reducer.compressor["['w']"]["residual"], np.array([[0.25, -0.25], [0.125, -0.5]]))
    assert_close(reducer.accumulated["['w']"], PINNED_BATCH)
    assert (step.model_state(state), gr.unreplicate(state.key)) == (3, jax.random.key(5))
    state, _ = step(state, PINNED_BATCH)
    assert step.params(state)["w"].tolist() == [-0.625, 0.875]


def test_a_newer_format_is_refused(tmp_path):
    shutil.copytree(VERSION_1, tmp_path / "run")
    manifest = tmp_path / "run" / "3" / "manifest" / "metadata"
    manifest.write_text(json.dumps({**json.loads(manifest.read_text()), "version": 2}))
    with pytest.raises(ValueError, match="Upgrade gradreduce"):
        gr.restore_checkpoint(tmp_path / "run", pinned_step()[1])


@pytest.mark.parametrize(("weight_fn", "replicas"), [(None, 2), (len, 2), (len, 8)])
@pytest.mark.slow
def test_resizing_mid_window_keeps_the_gradient(weight_fn, replicas, tmp_path):
    def start(count):
        options = {"weight_fn": weight_fn, "mesh": mesh_of(count)}
        reducer = Reducer(accumulation_steps=2)
        step = gr.TrainStep(lambda w, x: (w * x).mean(), optax.sgd(1), reducer, **options)
        return step, step.init(0.0)

    first, second = np.float32([3, 5, 7, 9]), np.zeros(4 if weight_fn is None else 8, np.float32)
    step, state = start(4)
    gr.save_checkpoint(tmp_path, step(state, first)[0], 1)
    step, like = start(replicas)
    state, _ = step(gr.restore_checkpoint(tmp_path, like), second)
    assert_close(step.params(state), -np.r_[first, second].mean())


def test_a_reducers_own_weighted_window_keeps_its_totals(tmp_path):
    reducer = Reducer(accumulation_steps=2)
    grads, weights = np.float32([1, 2, 3, 4]), np.float32([2, 0, 1, 3])
    init = jax.vmap(reducer.init)
    _, state = jax.vmap(reducer.update, axis_name="data")(grads, init(grads), weights)
    gr.save_checkpoint(tmp_path, jax.tree.map(np.asarray, state), 1)
    restored = gr.restore_checkpoint(tmp_path, jax.tree.map(np.asarray, init(grads[:2])))
    assert restored.weight.sum() == weights.sum()
    assert restored.accumulated[""].sum() == grads @ weights


@pytest.mark.slow
def test_a_sparse_accumulator_takes_another_size_between_windows(tmp_path):
    def start(count):
        step = gr.TrainStep(
            lambda params, ids: gr.embedding_lookup(params["table"], ids).mean(),
            optax.sgd(1),
            Reducer(accumulation_steps=2),
            rows=lambda ids: {"table": ids},
            mesh=mesh_of(count),
        )
        return step, step.init({"table": np.zeros((6, 1), np.float32)}, example_batch=ids)

    ids = np.arange(4)
    step, state = start(1)
    for number in (1, 2):
        state, _ = step(state, ids)
        gr.save_checkpoint(tmp_path, state, number)
    step, like = start(2)
    like, _ = step(like, ids + 2)  # What `like` holds must not leak in.
    with pytest.raises(ValueError, match="middle of a window"):
        gr.restore_checkpoint(tmp_path, like, step=1)
    state = gr.restore_checkpoint(tmp_path, like)
    assert (np.asarray(state.opt_state.reducer.accumulated["['table']"].indices) == 6).all()
    state, _ = train(step, state, [ids] * 2)
    assert step.params(state)["table"].ravel().tolist() == [-0.5] * 4 + [0] * 2
