"""Checkpoints from the middle of a round, on other numbers of sites, and to and from other runs."""

import jax
import numpy as np
import optax
import pytest
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P
from models import grid_of, mlp_batches, mlp_loss, mlp_params, placed, train
from reference.local_steps import Sites, cut, mean
from replicas import assert_close, assert_same_bits, cases, mesh_of, several_devices

import gradreduce as gr

pytestmark = several_devices
ADAM, OUTER = optax.adam(0.01, eps=1e-3), optax.sgd(0.7, 0.9, nesterov=True)
LOCAL = gr.LocalSteps(ADAM, 3, outer=OUTER)
FSDP = {"hidden": P(None, "model"), "bias": P(), "out": P("model")}


def started(shape, optimizer=LOCAL, specs=P(), loss_scale=None, **options):  # noqa: B008
    """A step whose mesh has this many sites and replicas in each, and its first state."""
    mesh = Mesh(np.reshape(jax.devices()[: np.prod(shape)], shape), ("data", "model"))
    reducer = gr.DistributedGradReducer(mesh.axis_names, compress_over="data", **options)
    step = gr.TrainStep(mlp_loss, optimizer, reducer, mesh=mesh, loss_scale=loss_scale)
    return step, step.init(placed(mlp_params(), mesh, specs))


def continued(folder, run, batches):
    step, like = run
    return train(step, gr.restore_checkpoint(folder, like), batches)[0]


@pytest.mark.parametrize("layout", cases("plain", "everything", quick=["plain"]))
def test_the_middle_of_a_round_resumes_to_the_same_bits(layout, tmp_path):
    options = {"specs": FSDP, "loss_scale": "dynamic", "accumulation_steps": 2}
    options = {"compression": "int4"} | (options if layout == "everything" else {})
    (step, state), batches = started((2, 4), **options), mlp_batches(13)
    state, _ = train(step, state, batches[:7])
    gr.save_checkpoint(tmp_path, state, 7)
    assert_same_bits(gr.restore_params(tmp_path), step.params(state))
    resumed = continued(tmp_path, started((2, 4), **options), batches[7:])
    assert_same_bits(resumed, train(step, state, batches[7:])[0])


@pytest.mark.parametrize(
    ("before", "after", "specs"),
    cases(
        ((4, 1), (3, 2), P()),
        ((2, 4), (4, 2), FSDP),
        ((2, 2), (2, 4), FSDP),
        quick=[((4, 1), (3, 2), P())],
    ),
)
def test_other_sites_go_on_from_the_mean(before, after, specs, tmp_path):
    (step, state), batches = started(before), mlp_batches(9)
    gr.save_checkpoint(tmp_path, train(step, state, batches[:5])[0], 5)
    expected = Sites(mlp_loss, ADAM, OUTER, 3, mlp_params(), before[0]).run(batches[:5])
    if after[0] != before[0]:
        expected.resize(after[0])
    run = started(after, specs=specs)
    found = run[0].params(continued(tmp_path, run, batches[5:]))
    assert_close(found, expected.run(batches[5:]).shared)


@pytest.mark.slow
@pytest.mark.parametrize("compression", ["int2", "2bit", "topk", "powersgd"])
def test_residuals_fit_sites_of_another_size(compression, tmp_path):
    def run(shape):
        reducer = gr.DistributedGradReducer("data", compression=compression)
        step = gr.TrainStep(mlp_loss, LOCAL, reducer, mesh=grid_of(shape))
        return step.init([np.zeros(shape, "f") for shape in ((32,), (16, 32), (256, 64))])

    state = run((8, 1))
    rows = jax.tree.map(lambda x: (x.T + np.arange(8, dtype="f")).T, state.round.reducer.compressor)
    state = state._replace(
        round=state.round._replace(reducer=state.round.reducer._replace(compressor=rows))
    )
    gr.save_checkpoint(tmp_path, state, 0)
    restored = gr.restore_checkpoint(tmp_path, run((2, 4))).round.reducer.compressor
    assert restored.keys() == rows.keys()
    assert all(np.all(np.asarray(entry["residual"]) == 3.5) for entry in restored.values())


@pytest.mark.slow
def test_sites_that_skipped_different_steps_can_be_merged(tmp_path):
    (step, state), batches = started((2, 1), loss_scale="dynamic"), mlp_batches(2)
    batches[1]["y"][-1] = np.inf
    gr.save_checkpoint(tmp_path, train(step, state, batches)[0], 2)
    step, like = started((4, 1), loss_scale="dynamic")
    state = gr.restore_checkpoint(tmp_path, like)
    assert state.loss_scale.scale.tolist() == [2**15] * 4 and step.opt_state(state)[0].count == 2


@pytest.mark.slow
@pytest.mark.parametrize("takes_local_steps", [False, True])
def test_a_site_that_has_overflowed_spoils_no_other(takes_local_steps, tmp_path):
    def run(optimizer, sites):
        step = gr.TrainStep(
            lambda w, x: (w[0] + w[2] / 4) * x.sum(), optimizer, mesh=mesh_of(sites)
        )
        return step, step.init(
            np.float32([0, -np.inf, 0])
        )  # The last grows huge, but stays finite.

    sgd = optax.sgd(1, momentum=0.5)
    local = gr.LocalSteps(sgd, 8, outer=optax.sgd(1))
    gr.save_checkpoint(tmp_path, train(*run(local, 2), [np.float32([1, 3e38])] * 2)[0], 2)
    step, like = run(local if takes_local_steps else sgd, 4)
    state = step.flush(gr.restore_checkpoint(tmp_path, like))
    assert step.params(state).tolist() == [-2.5, -np.inf, -0.625]
    assert step.opt_state(state)[0].trace.tolist() == [1.5, 0, 0.375]


@pytest.mark.parametrize("specs", cases(P(), FSDP, quick=[P()]))
def test_a_synchronous_run_continues_with_local_steps_and_back(specs, tmp_path):
    batches, synchronous, local = (
        mlp_batches(9),
        started((2, 1), ADAM),
        started((2, 2), specs=specs),
    )
    together = Sites(mlp_loss, ADAM, optax.sgd(1), 1, mlp_params(), 1).run(batches[:2])
    gr.save_checkpoint(
        tmp_path, train(synchronous[0], synchronous[0].init(mlp_params()), batches[:2])[0], 2
    )

    apart = Sites(mlp_loss, ADAM, OUTER, 3, together.shared, 2)
    apart.states = together.states * 2
    state = continued(tmp_path, local, batches[2:7])
    assert_close(local[0].params(state), apart.run(batches[2:7]).shared)
    gr.save_checkpoint(tmp_path, state, 7)

    together.shared, together.own, together.states = (
        mean(apart.own),
        [mean(apart.own)],
        [mean(apart.states)],
    )
    state = continued(tmp_path, synchronous, batches[7:])
    assert_close(synchronous[0].params(state), together.run(batches[7:]).shared)


@pytest.mark.slow
def test_a_switch_keeps_an_open_window_and_model_state_and_starts_residuals_afresh(tmp_path):
    def loss(w, x, model_state):
        return (w * x.mean(0)).sum(), model_state + x.mean()

    def run(optimizer):
        reducer = gr.DistributedGradReducer(compression="int8", accumulation_steps=2)
        step = gr.TrainStep(loss, optimizer, reducer, mesh=mesh_of(2))
        return step, step.init(np.zeros((64, 64), np.float32), model_state=0.0)

    batch = np.float32([1, 3])[:, None, None] * np.ones((2, 64, 64), np.float32)
    synchronous, local = run(optax.sgd(1)), run(gr.LocalSteps(optax.sgd(1), 4, outer=optax.sgd(1)))
    gr.save_checkpoint(tmp_path, train(*run(optax.sgd(1)), [batch] * 3)[0], 3)
    flushed = local[0].flush(continued(tmp_path, local, []))
    assert_close(local[0].params(flushed), np.full((64, 64), -4), rtol=0.01)
    gr.save_checkpoint(tmp_path, continued(tmp_path, local, [batch] * 2), 5)
    state = continued(tmp_path, synchronous, [batch])
    assert_close(synchronous[0].params(state), np.full((64, 64), -6), rtol=0.01)
    assert synchronous[0].model_state(state) == 12
    with pytest.raises(ValueError, match=r"Pass a fresh step\.init"):
        gr.restore_checkpoint(tmp_path, jax.eval_shape(lambda: synchronous[1]))


@pytest.mark.slow
def test_the_state_of_a_distributed_optimizer_resizes(tmp_path):
    optimizer, batches = gr.DistributedOptimizer(LOCAL), mlp_batches(6)

    def own_step(params, state, batch):
        updates, state = optimizer.update(jax.grad(mlp_loss)(params, batch), state, params)
        return optax.apply_updates(params, updates), state

    def one_round(state, batches, count):
        step, carry = (
            jax.pmap(own_step, "data", devices=jax.devices()[:count]),
            (state.shared, state),
        )
        for batch in batches:
            parts = jax.tree.map(lambda *xs: np.stack(xs), *cut(batch, count))
            carry = jax.block_until_ready(step(*carry, parts))
        return carry[1]

    def first(count):
        return gr.replicate(optimizer.init(mlp_params()), jax.devices()[:count])

    gr.save_checkpoint(tmp_path, one_round(first(4), batches[:3], 4), 3)
    state = one_round(gr.restore_checkpoint(tmp_path, first(2)), batches[3:], 2)
    expected = Sites(mlp_loss, ADAM, OUTER, 3, mlp_params(), 4).run(batches[:3]).resize(2)
    assert_close(gr.unreplicate(state.shared), expected.run(batches[3:]).shared)
