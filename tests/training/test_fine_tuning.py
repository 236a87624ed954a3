"""Shared arguments, metrics, evaluation, short windows and profiles."""

import logging
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from models import compiled_collectives, train
from replicas import assert_close, assert_same_bits, mesh_of, normal, several_devices

import gradreduce as gr

pytestmark = several_devices
Reducer = gr.DistributedGradReducer
SGD = optax.sgd(1)
both_ways = pytest.mark.parametrize(
    "mesh", [None, jax.make_mesh((jax.device_count(),), ("data",))], ids=["pmap", "mesh"]
)


def linear(w, x):
    return w * x.mean()


@both_ways
def test_shared_arguments_are_not_cut_sent_or_donated(mesh, caplog):
    def loss(w, x, teacher, temperature):
        assert teacher["table"].shape == (999, 3)
        return teacher["squash"](teacher["table"].mean()) * temperature * w * x.mean(), x

    step = gr.TrainStep(loss, SGD, mesh=mesh, has_aux=True)
    teacher = {"table": jnp.full((999, 3), -2.0), "squash": jnp.abs}
    state, metrics = step(step.init(0.0), np.arange(8.0), teacher, 1.0)
    with jax.log_compiles(), caplog.at_level(logging.WARNING):
        state, _ = step(state, np.arange(8.0), teacher, 3.0)
    assert "Compiling" not in caplog.text
    assert_close(step.params(state), -28)
    assert not teacher["table"].is_deleted() and metrics.aux[5] == 5
    lowered = step.lower(state, jax.ShapeDtypeStruct((8,), np.float32), teacher, 1.0)
    assert max(size for _, _, size, _ in compiled_collectives(lowered)) < 100
    assert not state.step.is_deleted()


def test_model_state_that_the_loss_leaves_alone_is_not_sent():
    def loss(w, x, model_state):
        return w * model_state["base"].sum(), {**model_state, "mean": x.mean()}

    step = gr.TrainStep(loss, SGD, mesh=mesh_of(2))
    state = step.init(0.0, model_state={"base": np.ones(999, np.float32), "mean": 0.0})
    assert max(size for _, _, size, _ in compiled_collectives(step.lower(state, np.ones(2)))) < 100


def test_metrics_unpack_into_four_and_carry_the_gradients_norm():
    def loss(params, ids):
        return gr.embedding_lookup(params["table"], ids).sum() + 12 * params["w"]

    optimizer = optax.chain(optax.clip_by_global_norm(1), SGD)
    step = gr.TrainStep(
        loss, optimizer, rows=lambda ids: {"table": ids}, loss_scale=8, mesh=mesh_of(2)
    )
    _, metrics = step(
        step.init({"table": np.zeros((3, 1), "f"), "w": 0.0}), np.tile([0] * 3 + [2] * 4, 2)
    )
    assert tuple(metrics) == (0, None, False, 8)
    for copy in (
        jax.device_get(metrics),
        metrics._replace(aux=1),
        pickle.loads(pickle.dumps(metrics)),
    ):
        assert copy.grad_norm == 13 and "grad_norm=" in repr(copy)


@both_ways
def test_evaluate_takes_batches_of_any_lengths(mesh):
    def scores(w, batch, offset):
        assert len(batch["x"]) <= 2
        return {
            "value": jnp.log(batch["x"]) * w + offset,
            "large": batch["x"][:, 0] > batch["limit"],
        }

    step, x = gr.TrainStep(linear, SGD, mesh=mesh), np.exp(normal(0, 28, 2))
    batches = ({"x": part, "limit": 1.0} for part in np.split(x, [11, 11, 27]))
    state = step.init(2.0)
    expected = {"value": np.log(x).mean(0) * 2 + 5, "large": (x[:, 0] > 1).mean()}
    assert_close(step.evaluate(state, scores, batches, 5.0), expected)
    assert step.params(state) == 2


@pytest.mark.parametrize(
    ("message", "fn", "batches"),
    [
        ("one value for each example", linear, [np.ones(8)]),
        ("no example", jnp.multiply, []),
        ("one row for each example", linear, [(np.ones(8), np.ones(3))]),
        (r"Pass \[batch\]", linear, {"x": np.ones(8)}),
        ("wrap around", jnp.multiply, [np.full(8, 2**32 + 1)]),
    ],
)
def test_bad_evaluation(message, fn, batches):
    step = gr.TrainStep(linear, SGD)
    with pytest.raises((TypeError, ValueError), match=message):
        step.evaluate(step.init(0.0), fn, batches)


@pytest.mark.parametrize("rows", [None, lambda ids: {"table": ids}])
def test_ids_that_would_wrap_around_are_refused(rows):
    step = gr.TrainStep(
        lambda p, ids, *_: gr.embedding_lookup(p["table"], ids).sum(), SGD, rows=rows
    )
    state = step.init({"table": np.ones((4, 2), np.float32)})
    with pytest.raises(ValueError, match="batch holds 4294967297"):
        step(state, np.full(8, 2**32 + 1))
    with pytest.raises(ValueError, match=r"shared\[0\] holds 4294967297"):
        step(state, np.ones(8, int), np.full(8, 2**32 + 1))


def test_flush_ends_a_short_window_and_leaves_an_empty_one():
    step = gr.TrainStep(linear, optax.sgd(1, momentum=0.5), Reducer(accumulation_steps=3))
    state, _ = train(step, step.init(0.0), [np.full(8, 1.0), np.full(8, 3.0)])
    state = step.flush(state)
    assert step.params(state) == -2
    before = jax.tree.map(np.array, state)
    state = step.flush(state)
    assert_same_bits(state, before)
    state, _ = train(step, state, [np.full(8, 4.0)] * 3)
    assert step.params(state) == -2 - (4 + 1)


def test_a_profile_can_tell_the_parts_apart():
    step = gr.TrainStep(lambda w, x: jnp.sum(w**2), optax.adam(1), Reducer(compression="int8"))
    text = step.lower(step.init(np.ones((64, 64), "f")), np.ones(8)).as_text(debug_info=True)
    for scope in ("gradient", "encode", "exchange", "decode", "optimizer"):
        assert f"{scope}/" in text


def test_a_state_from_before_layouts_continues():
    step = gr.TrainStep(lambda w, x, model_state: (linear(w, x), model_state + 1), SGD)
    state, _ = step(step.init(0.0, model_state=0)._replace(layout=None), np.ones(8))
    assert (step.params(state), step.model_state(state)) == (-1, 1)


@pytest.mark.parametrize("is_split", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_evaluate_scores_the_parameters_that_it_is_given(is_split):
    def values(params, x):
        assert params["w"].dtype == jnp.bfloat16
        return x @ params["w"].astype(jnp.float32) + params["offset"]

    mesh, x = mesh_of(2), np.float32([[1, 2], [3, 4], [5, 9]])
    w = jnp.ones(2, jnp.bfloat16)
    w = jax.device_put(w, jax.NamedSharding(mesh, jax.P("data"))) if is_split else w
    step = gr.TrainStep(lambda *args: values(*args).mean(), optax.sgd(1), mesh=mesh)
    state = step.init({"w": w, "offset": np.int32(100)})
    average = jnp.float32([1.001, 2.0])  # An average is kept in float32, and scored as the model.
    for offset, expected in (np.int32(7), 20), (None, 113):
        found = step.evaluate(state, values, [x], params={"w": average, "offset": offset})
        assert found == pytest.approx(expected, rel=1e-6)
    assert step.evaluate(state, values, [x], params=step.params(state)) == 108
    assert step.evaluate(state, values, [x]) == 108 and not average.is_deleted()
    for wrong, message in [
        ({"w": np.ones(3), "offset": None}, r"params\['w'\] is \(3,\) .* but \(2,\) in the state"),
        ({"w": average, "offset": 1.0}, r"params\['offset'\] .* and only there"),
        ({"w": average, "offset": np.int32([1])}, r"params\['offset'\] is \(1,\)"),
        (state, "like step.params"),
    ]:
        with pytest.raises(ValueError, match=message):
            step.evaluate(state, values, [x], params=wrong)
    with pytest.raises(TypeError, match=r"params\['w'\] is a ShapeDtypeStruct"):
        step.evaluate(state, values, [x], params=jax.eval_shape(lambda: {"w": average}))
