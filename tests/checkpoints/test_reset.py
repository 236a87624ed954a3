"""Checkpoints restored under another compressor, accumulation or loss scale."""

from pathlib import Path

import jax
import numpy as np
import optax
import pytest
from checkpoints import runs
from frameworks import nnx_or_skip
from jax.sharding import PartitionSpec as P
from models import mlp_batches, mlp_loss, mlp_params, placed, train
from reference.local_steps import Sites
from replicas import assert_close, assert_same_bits, devices, mesh_of, several_devices

import gradreduce as gr

pytestmark = several_devices
slow = pytest.mark.slow
ADAM = optax.adam(optax.linear_schedule(0.1, 0.01, 6), eps=1e-3)
RELEASED = Path(__file__).with_name("release_0_1")


def started(replicas, loss_scale=None, optimizer=ADAM, **options):
    """A step whose gradient on each replica is that replica's row of the batch."""
    reducer = gr.DistributedGradReducer(**options)
    step = gr.TrainStep(
        lambda w, x: (w * x).sum(),
        optimizer,
        reducer,
        loss_scale=loss_scale,
        mesh=mesh_of(replicas),
    )
    return step, step.init(np.zeros(8, np.float32))


def rows(numbers, replicas):
    return [runs.gradients(number, (8,))[:replicas] for number in numbers]


def with_adam(gradients):
    w = np.zeros(8, np.float32)
    state = ADAM.init(w)
    for gradient in gradients:
        updates, state = ADAM.update(gradient, state)
        w = optax.apply_updates(w, updates)
    return w, state


def test_a_run_that_changes_everything_matches_plain_optax(tmp_path):
    """It drops a residual and half a window, and is in its warm-up for one window more."""
    before, after = rows(range(5), 4), rows(range(5, 14), 2)
    step, state = started(4, compression="2bit", accumulation_steps=2)
    gr.save_checkpoint(tmp_path, train(step, state, before)[0], 5)
    two_bit = {"type": "2bit", "threshold": 0.25}
    step, like = started(2, "dynamic", compression=two_bit, accumulation_steps=3, warmup_steps=3)
    state = gr.restore_checkpoint(tmp_path, like, reset_reducer=True)
    state, _ = train(step, state, after)

    def sent(windows, threshold):
        residual = 0
        for window in windows:
            residual = residual + np.mean(window, 0)
            levels = np.where(abs(residual) >= threshold, np.sign(residual) * threshold, 0)
            residual = residual - levels
            yield levels.mean(0)

    exact = np.mean(after[:3], (0, 1))
    gradients = [*sent([before[:2], before[2:4]], 0.5), exact, *sent([after[3:6], after[6:]], 0.25)]
    assert_close((step.params(state), step.opt_state(state)), with_adam(gradients))
    assert state.step.tolist() == [14, 14] and not like.loss_scale.scale.is_deleted()


def test_version_1_keeps_its_step_key_and_model_state():
    reducer = gr.DistributedGradReducer(compression="bf16")
    step = gr.TrainStep(lambda *_, **__: 0.0, optax.sgd(1), reducer, mesh=mesh_of(2))
    params = {name: np.zeros(runs.SHAPE, np.float32) for name in runs.COMPRESSORS}
    like = step.init(params, key=jax.random.key(0), model_state={"drawn": np.float32(0)})
    state = gr.restore_checkpoint(RELEASED / "compressors", like, reset_reducer=True)
    found = runs.on_host(state)
    assert found.pop(".opt_state.reducer.micro_step").tolist() == [0, 0]
    with np.load(RELEASED / "compressors" / "saved.npz") as saved:
        assert_same_bits(found, {path: saved[path][:2] for path in found})


@slow
def test_a_round_of_local_steps_goes_on_without_its_unfinished_window(tmp_path):
    outer, batches = optax.sgd(0.7, 0.9), mlp_batches(6)

    def run(optimizer, loss_scale=None, **options):
        reducer = gr.DistributedGradReducer(**options)
        step = gr.TrainStep(mlp_loss, optimizer, reducer, mesh=mesh_of(2), loss_scale=loss_scale)
        return step, step.init(mlp_params())

    local = gr.LocalSteps(ADAM, 3, outer=outer)
    twice = [batches[0], batches[0], batches[1], batches[1], batches[5]]
    state, _ = train(*run(local, "dynamic", compression="2bit", accumulation_steps=2), twice)
    gr.save_checkpoint(tmp_path, state, 5)
    step, like = run(local)
    state, _ = train(step, gr.restore_checkpoint(tmp_path, like, reset_reducer=True), batches[2:])
    expected = Sites(mlp_loss, ADAM, outer, 3, mlp_params(), 2).run(batches[:2])
    mean = jax.tree.map(lambda a, b: (a + b) / 2, *expected.own)
    assert_close(step.params(state), expected.run(batches[2:]).shared)

    step, like = run(ADAM, compression="int8", accumulation_steps=3)
    assert_close(step.params(gr.restore_checkpoint(tmp_path, like, reset_reducer=True)), mean)


@slow
def test_a_sharded_state_takes_another_reducer(tmp_path):
    def run(replicas, specs, compression, **options):
        mesh, reducer = mesh_of(replicas), gr.DistributedGradReducer(compression=compression)
        step = gr.TrainStep(mlp_loss, ADAM, reducer, mesh=mesh, **options)
        return step, step.init(placed(mlp_params(), mesh, specs))

    step, state = run(4, P(), "none", shard_optimizer=True, loss_scale=8)
    state, _ = train(step, state, mlp_batches(2))
    gr.save_checkpoint(tmp_path, state, 2)
    other, like = run(2, {"hidden": P(None, "data"), "bias": P(), "out": P("data")}, "2bit")
    found = gr.restore_checkpoint(tmp_path, like, reset_reducer=True)
    assert_same_bits(other.params(found), step.params(state))
    assert_same_bits(other.opt_state(found), step.opt_state(state))
    for x, y in zip(*map(jax.tree.leaves, (found, like)), strict=True):
        assert x.sharding.is_equivalent_to(y.sharding, x.ndim)


def own_state(replicas, value, optimizer=ADAM, size=8, **options):
    """As a step of the user's own holds it, with `value` in every leaf."""
    w, reducer = np.zeros(size, np.float32), gr.DistributedGradReducer(**options)
    state = {
        "bare": reducer.init(w),
        "opt": gr.DistributedOptimizer(optimizer, reducer).init(w),
        "local": gr.DistributedOptimizer(gr.LocalSteps(optimizer, 2), reducer).init(w),
        "weight": w,
    }
    return jax.tree.map(lambda x: np.full((replicas, *x.shape), value, x.dtype), state)


def test_a_state_of_the_users_own_resets_only_its_reducers(tmp_path):
    gr.save_checkpoint(tmp_path, own_state(4, 1, compression="2bit"), 1, replica_axis=True)
    like = own_state(2, 0, compression="2bit", accumulation_steps=2)
    state = gr.restore_checkpoint(tmp_path, like, reset_reducer=True)
    for path, x in runs.on_host(state).items():
        is_reset = ("bare" in path or ".reducer." in path) and not path.endswith(".windows")
        assert np.all(x == (0 if is_reset else 1)), path


@slow
def test_an_nnx_optimizer_takes_another_reducer():
    nnx = nnx_or_skip()
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(nnx.Dropout(0.5, rngs=rngs), nnx.Linear(8, 1, rngs=rngs))
    inner = gr.DistributedOptimizer(optax.sgd(1, momentum=0.5))
    like = gr.replicate(nnx.state((model, nnx.Optimizer(model, inner, wrt=nnx.Param))), devices(2))
    found = runs.on_host(
        gr.restore_checkpoint(RELEASED / "nnx_optimizer", like, reset_reducer=True)
    )
    with np.load(RELEASED / "nnx_optimizer" / "saved.npz") as saved:
        for path, x in found.items():
            assert_same_bits(x, saved[path][:2] * np.array("micro_step" not in path))


def test_errors_name_the_option_only_where_it_helps(tmp_path):
    gr.save_checkpoint(tmp_path, own_state(2, 1, compression="2bit"), 1)
    for options in ({}, {"compression": "2bit", "accumulation_steps": 2}):
        with pytest.raises(ValueError, match=r"is missing in the .* Pass reset_reducer=True"):
            gr.restore_checkpoint(tmp_path, own_state(2, 0, **options))
    for reset in (False, True):
        for like in (own_state(2, 0, size=4), own_state(2, 0, optax.sgd(1))):
            with pytest.raises(ValueError, match="the model and optimizer that were saved"):
                gr.restore_checkpoint(tmp_path, like, reset_reducer=reset)
    with pytest.raises(ValueError, match="has no values there"):
        gr.restore_checkpoint(tmp_path, jax.eval_shape(lambda: own_state(2, 0)), reset_reducer=True)
    with pytest.raises(TypeError, match="reset_reducer must be True or False"):
        gr.restore_checkpoint(tmp_path, own_state(2, 0), reset_reducer="yes")
    gr.save_checkpoint(tmp_path, started(2, "dynamic")[1], 2)
    with pytest.raises(ValueError, match=r"loss_scale\.scale is missing .* reset_reducer=True"):
        gr.restore_checkpoint(tmp_path, started(2)[1])


@pytest.mark.filterwarnings("error")
def test_an_unfinished_window_gives_its_true_mean_under_other_accumulation(tmp_path):
    batches = rows(range(6), 2)
    gr.save_checkpoint(tmp_path, train(*started(2, accumulation_steps=4), batches[:3])[0], 3)
    for steps, windows in {2: [batches[:4], batches[4:]], 6: [batches]}.items():
        step, like = started(2, accumulation_steps=steps)
        state, _ = train(step, gr.restore_checkpoint(tmp_path, like), batches[3:])
        assert_close(step.params(state), with_adam(np.mean(x, (0, 1)) for x in windows)[0])


@slow
@pytest.mark.filterwarnings("error")
def test_an_unfinished_sparse_window_is_refused_only_under_another_length(tmp_path):
    def started(steps):
        """The accumulators have one shape at any length."""
        step = gr.TrainStep(
            lambda params, ids: gr.embedding_lookup(params["table"], ids).sum(),
            optax.sgd(1),
            gr.DistributedGradReducer(accumulation_steps=steps),
            rows=lambda ids: {"table": ids},
            mesh=mesh_of(2),
        )
        ids = np.arange(8 // steps, dtype=np.int32)
        return step, step.init({"table": np.zeros((4, 1), np.float32)}, example_batch=ids), ids

    step, state, ids = started(2)
    gr.save_checkpoint(tmp_path, step(state, ids)[0], 1)
    state, _ = step(gr.restore_checkpoint(tmp_path, started(2)[1]), ids)
    assert_close(step.params(state)["table"], np.full((4, 1), -0.5))
    _, like, _ = started(4)
    with pytest.raises(ValueError, match=r"another length than 4.*reset_reducer"):
        gr.restore_checkpoint(tmp_path, like)
    assert gr.restore_checkpoint(tmp_path, like, reset_reducer=True).step[0] == 1
