"""`TrainStep.diagnose` against MXNet's 2-bit rule, written out in NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from replicas import assert_same_bits, devices, mesh_of, normal

import gradreduce as gr

MESH = mesh_of(2)
PARAMS = {"large": np.zeros((8, 16), np.float32), "small": np.zeros(32, np.float32)}
norm = np.linalg.norm


def loss(params, batch):
    """A replica's gradient is its one example."""
    return sum(jnp.sum(params[name] * batch[name][0]) for name in params)


def batch(seed):
    return {"large": normal(seed, 2, 8, 16), "small": normal(seed, 2, 32) / 10}


def two_bit(grads, residuals):
    """The replicas' mean of what they send, and their next residuals."""
    wanted = grads + residuals
    sent = np.where(np.abs(wanted) >= 0.5, np.sign(wanted) / 2, 0)
    return sent.mean(0), wanted - sent


def check(report, earlier, now):
    """`earlier` has gone through the compressor, and `now` is what the report is about."""
    errors, exact = {}, {name: norm(x.mean(0)) for name, x in now.items()}
    for name in now:
        residuals = two_bit(earlier[name], 0)[1]
        errors[name] = norm(two_bit(now[name], residuals)[0] - now[name].mean(0))
        found = report.errors[f"[{name!r}]"], report.residuals[f"[{name!r}]"]
        expected = errors[name] / exact[name], norm(residuals.mean(0)) / exact[name]
        assert found == pytest.approx(expected, rel=1e-4)
    assert report.error == pytest.approx(norm([*errors.values()]) / norm([*exact.values()]), 1e-4)
    assert list(report.errors.values()) == sorted(report.errors.values(), reverse=True)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize("layout", ["replicated", slow("fsdp"), slow("model")])
def test_it_gives_each_leafs_error_and_residual_and_leaves_the_state_alone(layout):
    mesh, params, options = MESH, PARAMS, {}
    if layout == "model":
        mesh, options = Mesh(np.reshape(devices(4), (2, 2)), ("data", "model")), {"loss_scale": 64}
    if layout != "replicated":
        params = jax.device_put(PARAMS, NamedSharding(mesh, P(mesh.axis_names[-1])))
    reducer = gr.DistributedGradReducer(compression="2bit", accumulation_steps=2)
    step = gr.TrainStep(loss, optax.adam(0.1), reducer, mesh=mesh, **options)
    state = step.init(params)
    for seed in (0, 0, 1):  # One whole window, and half of another.
        state, _ = step(state, batch(seed))
    before = jax.tree.map(np.array, state)
    report = step.diagnose(state, batch(2))
    check(report, batch(0), batch(2))
    assert_same_bits(state, before)
    assert report.advice == ()
    assert str(report).splitlines()[1].startswith("params['small']")
    assert "<td>params[&#x27;small&#x27;]</td>" in report._repr_html_()


@pytest.mark.slow
def test_with_local_steps_it_examines_the_change_of_a_whole_round():
    local = gr.LocalSteps(optax.sgd(1.0), 4, outer=optax.sgd(1.0))
    step = gr.TrainStep(loss, local, gr.DistributedGradReducer(compression="2bit"), mesh=MESH)
    state = step.init(PARAMS)
    for seed in (0, 0, 0, 0, 1):
        state, _ = step(state, batch(seed))
    first = jax.tree.map(lambda x: 4 * x, batch(0))
    half_a_round = jax.tree.map(lambda x, y: 2 * (x + y), batch(1), batch(2))
    check(step.diagnose(state, batch(2)), first, half_a_round)
    spoilt = batch(2)
    spoilt["large"][1] = np.nan  # The second site would skip this step.
    report = step.diagnose(state, spoilt)
    assert "not finite" in report.advice[0] and "up to 2.0 times too small" in str(report)


@pytest.mark.slow
def test_a_batch_stands_for_the_sum_of_a_window_where_gradients_are_summed():
    reducer = gr.DistributedGradReducer(compression="2bit", accumulation_steps=4, mean=False)
    step = gr.TrainStep(loss, optax.sgd(1), reducer, mesh=MESH, loss_scale=64)
    state = step.init(PARAMS)
    for _ in range(4):
        state, _ = step(state, batch(0))
    check(step.diagnose(state, batch(1)), *jax.tree.map(lambda x: 4 * x, (batch(0), batch(1))))


@pytest.mark.slow
def test_gradients_that_cancel_between_replicas_are_no_runaway():
    step = gr.TrainStep(
        loss, optax.sgd(1), gr.DistributedGradReducer(compression="int2"), mesh=MESH
    )

    def opposed(seed):
        return jax.tree.map(lambda x, y: np.stack([x[0], -x[0]]) + y / 50, batch(seed), batch(9))

    state = step.init(PARAMS)
    for seed in range(5):
        state, _ = step(state, opposed(seed))
    report = step.diagnose(state, opposed(5))
    assert max(report.residuals.values()) > 10 and report.advice == ()


def test_it_names_a_runaway_residual_and_a_gradient_that_is_not_finite():
    reducer = gr.DistributedGradReducer(compression="2bit", warmup_steps=1)
    step = gr.TrainStep(loss, optax.adam(0.1), reducer, mesh=MESH)
    steady = {"large": np.full((2, 8, 16), 0.5, "f"), "small": np.full((2, 32), 1e-25, "f")}
    state = step.init(PARAMS)
    assert step.diagnose(state, steady).errors == {"['small']": 1, "['large']": 0}
    for _ in range(31):
        state, _ = step(state, steady)
    report = step.diagnose(state, steady)
    [advice] = report.advice
    assert "params['small'] is 30 times its gradient" in advice and '"int2"' in advice
    assert str(report).endswith(advice) and "30 times" in report._repr_html_()

    idle = step.diagnose(state, steady | {"small": np.zeros((2, 32), "f")})
    assert (idle.error, idle.advice) == (0, ())
    spoilt = step.diagnose(state, steady | {"large": np.full((2, 8, 16), np.nan, "f")})
    assert np.isnan(spoilt.error) and next(iter(spoilt.errors)) == "['large']"
    assert "params['large'] is not finite" in spoilt.advice[0]


@pytest.mark.slow
def test_sparse_leaves_count_as_tables_and_local_and_frozen_ones_are_left_out():
    params = {name: np.zeros((4, 3), np.float32) for name in ("table", "local", "frozen")}
    data = {"ids": np.int32([1, 3, 1, 2]), "x": normal(0, 4, 3)}

    def loss(params, batch):
        rows = gr.embedding_lookup(params["table"], batch["ids"])
        return jnp.sum(rows * batch["x"]) + params["local"].sum() + params["frozen"].sum()

    frozen = optax.freeze({name: name == "frozen" for name in params})
    reducer = gr.DistributedGradReducer(
        compression="bf16", allreduce_filter=lambda path, _: "local" not in path
    )
    step = gr.TrainStep(
        loss,
        optax.chain(frozen, optax.sgd(1)),
        reducer,
        mesh=MESH,
        rows=lambda x: {"table": x["ids"]},
    )
    report = step.diagnose(step.init(params), data)
    lost = np.float32(data["x"].astype(jnp.bfloat16)) - data["x"]
    error, exact = (norm([x[0] + x[2], x[1], x[3]]) for x in (lost, data["x"]))
    assert report.errors == pytest.approx({"['table']": error / exact}, rel=1e-3)
    assert report.residuals == {}
