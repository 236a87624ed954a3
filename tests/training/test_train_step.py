import logging

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from models import mlp_batches, mlp_errors, mlp_loss, mlp_params, train, train_on_one_device
from replicas import agreed, assert_close, mesh_of, several_devices

import gradreduce as gr

pytestmark = several_devices
Reducer = gr.DistributedGradReducer
SGD = optax.sgd(0.1)


def layouts():
    grid = jax.make_mesh((2, 4), ("a", "b"))
    return {
        "pmap": {},
        **{f"mesh of {count}": {"mesh": mesh_of(count)} for count in (1, 2, 3, 8)},
        "one axis of a grid": {"mesh": grid, "reducer": Reducer("b")},
        "both axes of a grid": {"mesh": grid},
    }


SLOW_LAYOUTS = ("mesh of 1", "mesh of 2", "mesh of 8", "both axes of a grid")


@pytest.mark.parametrize(
    "layout", [pytest.param(x, marks=[pytest.mark.slow] * (x in SLOW_LAYOUTS)) for x in layouts()]
)
def test_replicas_train_as_one_device_does(layout):
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(0.01))
    step = gr.TrainStep(mlp_loss, optimizer, **layouts()[layout])
    state, history = train(step, step.init(mlp_params()), mlp_batches(4))
    params, losses = train_on_one_device(mlp_loss, optimizer, mlp_params(), mlp_batches(4))
    assert_close((step.params(state), [m.loss for m in history]), (params, losses), atol=1e-5)
    agreed(state.params)


@pytest.mark.parametrize(
    "layout", ["pmap", pytest.param("one axis of a grid", marks=pytest.mark.slow)]
)
def test_it_compiles_once_and_donates_only_its_own_state(layout, caplog):
    params = {"scale": 1.0, **jax.tree.map(jnp.asarray, mlp_params())}
    options = layouts()[layout]
    reducer = Reducer("b" if options else "data", compression="2bit", accumulation_steps=2)
    step = gr.TrainStep(
        lambda p, batch, key: p["scale"] * mlp_loss(p, batch),
        optax.adam(0.1),
        **{**options, "reducer": reducer},
        loss_scale="dynamic",
    )
    first = step.init(params, key=jax.random.key(0))
    copy = step.params(first)
    batches = jax.tree.map(jnp.asarray, mlp_batches(3))
    state, _ = train(step, first, batches[:1])
    with jax.log_compiles(), caplog.at_level(logging.WARNING):
        state, _ = train(step, state, batches[1:])
    assert "Compiling" not in caplog.text
    assert all(x.is_deleted() for x in jax.tree.leaves(first))
    assert_close(copy, params, 0, 0)
    assert step.params(state)["scale"] != 1
    with pytest.raises(RuntimeError, match="was donated"):
        step(first, batches[0])


@pytest.mark.parametrize("mesh", [None, mesh_of(8)])
@pytest.mark.parametrize("make_key", [jax.random.key, jax.random.PRNGKey])
def test_keys_model_state_and_aux(mesh, make_key):
    def loss(params, batch, *, key, model_state):
        model_state["mean"] = batch["x"].mean() * batch["gain"]
        model_state["calls"] += 1
        return params * 0.0, model_state, {"noise": jax.random.uniform(key), "x": batch["x"]}

    step = gr.TrainStep(loss, SGD, has_aux=True, mesh=mesh)
    start = {"mean": 0.0, "calls": 0, "flag": True, "rng": jax.random.key(3)}
    state = step.init(1.0, key=make_key(0), model_state=start)
    state, history = train(step, state, [{"x": np.arange(16.0), "gain": 2.0}] * 2)
    assert len({float(x) for m in history for x in np.asarray(m.aux["noise"])}) == 16
    assert_close(history[0].aux["x"], np.arange(16.0).reshape(8, 2))
    assert step.model_state(state) == {**start, "mean": 15, "calls": 2}


@pytest.mark.slow
def test_weights_and_accumulation_give_the_full_batch_gradient():
    def masked_loss(params, batch):
        return jnp.sum(mlp_errors(params, batch) * batch["real"]) / batch["real"].sum()

    batches = mlp_batches(4)
    for index, batch in enumerate(batches):
        batch["real"] = np.arange(24) < 4 + 5 * index  # leaves some replicas nothing
    optimizer = optax.adam(0.01)
    step = gr.TrainStep(
        masked_loss, optimizer, Reducer(accumulation_steps=2), weight_fn=lambda b: b["real"].sum()
    )
    state, history = train(step, step.init(mlp_params()), batches)
    joined = [jax.tree.map(lambda *xs: np.concatenate(xs), *batches[i : i + 2]) for i in (0, 2)]
    expected, _ = train_on_one_device(masked_loss, optimizer, mlp_params(), joined)
    assert_close(step.params(state), expected, atol=1e-5)
    assert_close(history[0].loss, masked_loss(mlp_params(), batches[0]))


def test_schedules_advance_once_a_window():
    optimizer = optax.sgd(lambda count: 10.0**count)
    step = gr.TrainStep(lambda w, x: -w * x.mean(), optimizer, Reducer(accumulation_steps=2))
    state, _ = train(step, step.init(0.0), [np.ones(8)] * 10)
    assert step.params(state) == pytest.approx(11111)


@pytest.mark.slow
def test_an_optimizer_with_a_line_search():
    optimizer, batch = optax.lbfgs(), mlp_batches(1)[0]

    @jax.jit
    def on_one_device(params, state):
        value, grad = jax.value_and_grad(mlp_loss)(params, batch)
        extra = {"value": value, "grad": grad, "value_fn": lambda p: mlp_loss(p, batch)}
        updates, state = optimizer.update(grad, state, params, **extra)
        return optax.apply_updates(params, updates), state

    expected, _ = on_one_device(*on_one_device(mlp_params(), optimizer.init(mlp_params())))
    step = gr.TrainStep(mlp_loss, optimizer, mesh=mesh_of(2))
    state, _ = train(step, step.init(mlp_params()), [batch] * 2)
    assert_close(step.params(state), expected, atol=1e-4)


def test_filtered_leaves_are_trained_locally_and_come_back_stacked():
    reducer = Reducer(allreduce_filter={"shared": True, "own": False})
    step = gr.TrainStep(lambda p, x: (p["shared"] + p["own"]) * x.sum(), optax.sgd(1), reducer)
    state, _ = step(step.init({"shared": 0.0, "own": 0.0}), np.arange(8.0))
    assert_close(step.params(state), {"shared": -3.5, "own": -np.arange(8.0)})


def one_step(loss=mlp_loss, optimizer=SGD, reducer=None, batch=None, start=None, **options):
    step = gr.TrainStep(loss, optimizer, reducer, **options)
    return step(step.init(mlp_params(), **(start or {})), batch or mlp_batches(1)[0])


BAD_USE = {
    r"batch\['x'\] has 10 examples.*8 devices": lambda: one_step(batch=mlp_batches(1, 10)[0]),
    r"batch\['name'\] is str": lambda: one_step(batch={"name": "first"}),
    "no parameter server": lambda: one_step(reducer=Reducer(ps_parameters=True)),
    "needs mesh=": lambda: one_step(reducer=Reducer(("a", "b"))),
    "the mesh's axes are": lambda: one_step(reducer=Reducer("batch"), mesh=mesh_of(2)),
    "optax transformation": lambda: one_step(optimizer=optax.sgd),
    "already a DistributedOptimizer": lambda: one_step(optimizer=gr.DistributedOptimizer(SGD)),
    "came from reducer.wrap": lambda: one_step(Reducer().wrap(mlp_loss)),
    "reducer must be": lambda: one_step(reducer="2bit"),
    "must be a scalar": lambda: one_step(mlp_errors),
    r"must return \(loss, aux\)": lambda: one_step(has_aux=True),
    "has_aux=True": lambda: one_step(lambda *args: (mlp_loss(*args), 1)),
    r"model_state\['a'\] went from \(\) to missing": lambda: one_step(
        lambda *args, model_state: (mlp_loss(*args), {}), start={"model_state": {"a": 1.0}}
    ),
    r"mixes leaves.*params\['bias'\]": lambda: one_step(
        optimizer=optax.chain(optax.clip_by_global_norm(1), SGD),
        reducer=Reducer(allreduce_filter=lambda path, _: "bias" not in path),
    ),
    "example_batch": lambda: one_step(rows=dict, reducer=Reducer(accumulation_steps=2)),
    "nothing to train": lambda: gr.TrainStep(mlp_loss, SGD).init({"n": 1}),
    "must come from step.init": lambda: gr.TrainStep(mlp_loss, SGD)(mlp_params(), {}),
    "loss_scale must be": lambda: one_step(loss_scale="auto"),
    "scale must be a positive": lambda: gr.FixedLossScale(0),
    "factor must be": lambda: gr.DynamicLossScale(factor=1),
    "no replica axis": lambda: gr.unreplicate(1.0),
}


@pytest.mark.parametrize("message", BAD_USE)
def test_bad_use(message):
    with pytest.raises((TypeError, ValueError), match=message):
        BAD_USE[message]()


@pytest.mark.slow
def test_a_loop_that_reads_no_result_does_not_deadlock():
    def loss(layers, x):
        for layer in layers:
            x = jnp.tanh(x @ layer)
        return x.mean()

    step = gr.TrainStep(loss, optax.adam(1e-3), mesh=mesh_of(4))
    state = step.init([np.eye(256, dtype=np.float32)] * 3)
    for _ in range(500):
        state, _ = step(state, np.ones((128, 256), np.float32))
    assert agreed(state.step) == 500


@pytest.mark.parametrize(("weight_fn", "sizes"), [(None, (8, 8)), (len, (8, 24))])
def test_an_optimizer_reads_the_whole_windows_loss(weight_fn, sizes):
    def loss(w, x):
        return jnp.mean((w - x) ** 2)

    polyak = optax.polyak_sgd(100.0)
    window = [np.full(size, x, np.float32) for size, x in zip(sizes, (5, 1), strict=True)]
    step = gr.TrainStep(loss, polyak, Reducer(accumulation_steps=2), weight_fn=weight_fn)
    state, _ = train(step, step.init(0.0), window * 2)
    w, whole = 0.0, np.concatenate(window)
    for _ in range(2):
        w -= np.mean((w - whole) ** 2) / np.mean(2 * (w - whole))
    assert_close(step.params(state), w, atol=1e-5)


def test_a_line_search_is_refused_with_accumulation():
    step = gr.TrainStep(mlp_loss, optax.lbfgs(), Reducer(accumulation_steps=2))
    with pytest.raises(ValueError, match="calls value_fn"):
        step.init(0.0)


def test_complex_parameters_descend():
    step = gr.TrainStep(lambda z, x: jnp.mean(jnp.abs(z - x) ** 2), optax.sgd(0.25))
    state, _ = step(step.init(0j), np.full(8, 2 + 4j, np.complex64))
    assert complex(step.params(state)) == pytest.approx(1 + 2j)
