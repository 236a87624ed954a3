import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from models import train, train_on_one_device
from replicas import agreed, assert_close, mesh_of, normal, several_devices

import gradreduce as gr

slow = pytest.mark.slow

PARAMS = {"table": normal(0, 30, 4), "out": normal(1, 4)}
# Rows repeat within and across replicas, and rows touched early are left alone later.
BATCHES = [np.random.default_rng(i).integers(5 * i, 5 * i + 8, 16) for i in range(4)]
SCHEDULE = optax.linear_schedule(0.5, 0.1, 3)
OPTIMIZERS = {
    "adam": (optax.adam(0.1),) * 2,
    "clipped": (optax.chain(optax.clip_by_global_norm(0.1), optax.sgd(1, momentum=0.9)),) * 2,
    "rowwise sgd": (gr.rowwise_sgd(SCHEDULE), optax.sgd(SCHEDULE)),
    "rowwise adagrad": (gr.rowwise_adagrad(0.5), optax.adagrad(0.5)),
    "rowwise, in a chain": (optax.chain(gr.rowwise_adagrad(0.5)), optax.adagrad(0.5)),
}


def loss(params, ids):
    return jnp.mean(jnp.sin(gr.embedding_lookup(params["table"], ids) @ params["out"]))


def dense_loss(params, ids):
    return jnp.mean(jnp.sin(params["table"][ids] @ params["out"]))


def rows(ids):
    return {"table": ids}


@pytest.mark.parametrize(
    ("name", "steps"),
    [
        ("rowwise adagrad", 2),
        ("clipped", 1),
        pytest.param("adam", 2, marks=slow),
        pytest.param("rowwise sgd", 2, marks=slow),
        pytest.param("rowwise adagrad", 1, marks=slow),
        pytest.param("rowwise, in a chain", 1, marks=slow),
    ],
)
def test_same_parameters_as_with_dense_gradients(name, steps):
    ours, plain = OPTIMIZERS[name]
    reducer = gr.DistributedGradReducer(accumulation_steps=steps)
    step = gr.TrainStep(loss, ours, reducer, rows=rows, loss_scale=None if steps == 1 else 8)
    state, _ = train(step, step.init(PARAMS, example_batch=BATCHES[0]), BATCHES)
    joined = np.reshape(BATCHES, (4 // steps, -1))
    assert_close(step.params(state), train_on_one_device(dense_loss, plain, PARAMS, joined)[0])
    agreed(state.params)


@pytest.mark.parametrize(
    ("optimizer", "steps", "loss_scale"),
    [
        (gr.rowwise_adagrad(0.1), 1, "dynamic"),
        pytest.param(gr.rowwise_adagrad(0.1), 2, None, marks=slow),
        pytest.param(gr.rowwise_sgd(0.1), 1, None, marks=slow),
        pytest.param(gr.rowwise_sgd(0.1), 2, "dynamic", marks=slow),
    ],
)
@pytest.mark.slow
def test_rowwise_steps_never_copy_the_table(optimizer, steps, loss_scale):
    reducer = gr.DistributedGradReducer(accumulation_steps=steps, compression="2bit")
    step = gr.TrainStep(loss, optimizer, reducer, rows=rows, loss_scale=loss_scale, mesh=mesh_of(2))
    params = {**PARAMS, "table": np.zeros((54321, 4), np.float32)}
    state = step.init(params, example_batch=BATCHES[0])
    compiled = step.lower(state, BATCHES[0]).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < params["table"].nbytes / 10
    lines = compiled.as_text().splitlines()
    assert not [line for line in lines if "54321" in line and " copy(" in line]


@several_devices
def test_a_bad_id_is_skipped_under_a_loss_scale():
    step = gr.TrainStep(loss, gr.rowwise_sgd(1), rows=rows, loss_scale=1)
    state, metrics = step(step.init(PARAMS), np.r_[np.zeros(7, int), 30])
    assert metrics.skipped
    assert_close(step.params(state), PARAMS, 0, 0)


def test_repeated_rows_are_merged_before_they_meet_a_narrow_table():
    update = gr.RowTensor([0] * 4, jnp.full(4, 0.5, jnp.bfloat16), (2,))
    table = jax.jit(gr.apply_updates)(jnp.array([256, 1], jnp.bfloat16), update)
    assert table.tolist() == [258, 1]
