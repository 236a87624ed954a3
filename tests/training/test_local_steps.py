"""`LocalSteps` in a `TrainStep`, against its definition in plain optax."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P
from models import (
    SPLITS,
    block_batches,
    block_errors,
    block_loss,
    block_params,
    compiled_collectives,
    grid_of,
    mlp_batches,
    mlp_errors,
    mlp_loss,
    mlp_params,
    placed,
    train,
)
from reference.local_steps import Sites, cut, mean
from replicas import assert_close, assert_same_bits, cases, mesh_of, normal, several_devices

import gradreduce as gr
from gradreduce.compression._registry import BY_NAME

pytestmark = several_devices
Reducer = gr.DistributedGradReducer
ADAM = optax.chain(optax.clip_by_global_norm(1), optax.adamw(0.01, eps=1e-3))
OUTER = optax.sgd(0.7, 0.9, nesterov=True)
LOCAL = gr.LocalSteps(ADAM, 3, outer=OUTER)
AVERAGING = optax.sgd(1.0)
BOTH_AXES = "data", "model"


def test_each_replica_is_a_site_by_default():
    step, batches = gr.TrainStep(mlp_loss, LOCAL), mlp_batches(8)
    state, history = train(step, step.init(mlp_params()), batches)
    expected = Sites(mlp_loss, ADAM, OUTER, 3, mlp_params(), 8).run(batches)
    assert_close(step.params(state), expected.shared)
    assert_close(step.opt_state(state), expected.states[0])
    assert_close([metrics.loss for metrics in history], [each[0] for each in expected.losses])
    errors = mlp_errors(expected.shared, batches[0])
    assert_close(step.evaluate(state, mlp_errors, batches[:1]), errors.mean())

    expected.end_round()
    state = step.flush(state)
    assert_close(step.params(state), expected.shared)
    before = jax.device_get(state)
    assert_same_bits(step.flush(state), before)


def test_the_default_outer_momentum_rises_to_its_limit():
    nesterov = optax.inject_hyperparams(optax.sgd)(
        1.0, lambda done: min((done + 1) / (done + 21), 0.8), nesterov=True
    )
    sgd, batches = optax.sgd(0.01), list(normal(0, 100, 2) + 1)
    step = gr.TrainStep(squared_error, gr.LocalSteps(sgd, 1), mesh=mesh_of(2))
    expected = Sites(squared_error, sgd, nesterov, 1, np.float32(9), 2).run(batches)
    assert_close(step.params(train(step, step.init(9.0), batches)[0]), expected.shared)


def squared_error(w, x):
    return jnp.mean((w - x) ** 2)


@pytest.mark.parametrize(
    ("local", "warns"),
    [
        (gr.LocalSteps(ADAM, 8), True),
        (gr.LocalSteps(optax.nadam(0.1, 0.95), 32), True),
        (gr.LocalSteps(optax.sgd(0.1, 0.9), 8), True),
        (gr.LocalSteps(optax.lion(0.1, 0.5), 8), True),
        (gr.LocalSteps(optax.amsgrad(0.1), 8), True),
        (gr.LocalSteps(ADAM, 32), False),
        (gr.LocalSteps(optax.adam(0.1, 0.5), 2), False),
        (LOCAL, False),
    ],
)
def test_momentum_that_outlasts_a_round_gets_a_warning(local, warns, recwarn):
    jax.eval_shape(gr.TrainStep(mlp_loss, local).init, mlp_params())
    assert any("use b1=0.5" in str(x.message) for x in recwarn) == warns


OVER_MODEL = {name: P(*[x and "model" for x in spec]) for name, spec in SPLITS["fsdp"].items()}
# The reducer's axes, the sites' axis, how the parameters are split, and the step's options.
LAYOUTS = {
    "two levels": (BOTH_AXES, "data", P(), {}),
    "two levels, sites last": (BOTH_AXES[::-1], "data", P(), {}),
    "tensor": ("data", None, SPLITS["tensor"], {}),
    "fsdp over another axis": ("data", None, OVER_MODEL, {}),
    "fsdp over the site's replicas": (BOTH_AXES, "data", OVER_MODEL, {}),
    "shard_optimizer": (BOTH_AXES, "data", P(), {"shard_optimizer": True}),
}


def by_site_last(batch):
    """Reorders examples so that each site gets the same ones when "data" is the minor axis."""
    return jax.tree.map(lambda x: x.reshape(2, 4, -1).swapaxes(0, 1).reshape(x.shape), batch)


@pytest.mark.parametrize(
    ("layout", "explicit"),
    cases(
        *((name, explicit) for name in LAYOUTS for explicit in (False, True)),
        quick=[("two levels", False), ("tensor", True)],
    ),
)
def test_every_layout_within_a_site(layout, explicit):
    axes, over, specs, options = LAYOUTS[layout]
    batches = block_batches(7)
    expected = Sites(block_loss, ADAM, OUTER, 3, block_params(), 2).run(batches)
    fed = list(map(by_site_last, batches)) if "last" in layout else batches
    with jax.set_mesh(mesh := grid_of((2, 4), explicit)):
        local = dataclasses.replace(LOCAL, over=over)
        step = gr.TrainStep(block_loss, local, Reducer(axes), **options)
        params = placed(block_params(), mesh, specs)
        state, history = train(step, step.init(params), fed)
        found, moments = step.params(state), step.opt_state(state)
        score = step.evaluate(state, block_errors, batches[:1])
        losses = [metrics.loss + 0 for metrics in history]
    assert_close(found, expected.shared, atol=1e-5)
    assert_close(moments, expected.states[0], atol=1e-5)
    assert_close(losses, [each[0] for each in expected.losses])
    assert_close(score, block_loss(expected.shared, batches[0]))
    for name, x in found.items():
        assert x.sharding.is_equivalent_to(params[name].sharding, x.ndim)
    assert all(len({s.data.tobytes() for s in x.addressable_shards}) == 1 for x in history[-1][:1])


def test_one_step_a_round_with_plain_averaging_is_synchronous_sgd():
    def loss(params, batch):
        return jnp.sum(mlp_errors(params, batch) * batch["real"]) / batch["real"].sum()

    batches = [{**x, "real": np.float32(normal(i, 24) > 0)} for i, x in enumerate(mlp_batches(3))]
    local = gr.LocalSteps(optax.sgd(0.1), 1, outer=AVERAGING)
    step = gr.TrainStep(loss, local, weight_fn=lambda batch: batch["real"].sum())
    expected = mlp_params()
    for batch in batches:
        expected = optax.tree.add_scale(expected, -0.1, jax.grad(loss)(expected, batch))
    assert_close(step.params(train(step, step.init(mlp_params()), batches)[0]), expected)


def two_sites(loss, local=LOCAL, step_options=None, **options):
    reducer = Reducer(BOTH_AXES, compress_over="data", **options)
    return gr.TrainStep(loss, local, reducer, mesh=grid_of((2, 4)), **step_options or {})


@pytest.mark.parametrize("compression", cases(*BY_NAME, quick=["int2"]))
def test_the_change_goes_through_the_compressor_and_its_residual(compression):
    def loss(w, x):
        return jnp.mean((w - x) ** 2) * w.size

    first, batches = normal(0, 64, 96), [normal(1 + i, 2, 64, 96) for i in range(6)]
    reducer, sgd = Reducer(compression=compression, warmup_steps=1), optax.sgd(0.125)
    update, sent = jax.vmap(reducer.update, axis_name="data"), jax.vmap(reducer.init)(batches[0])

    def reduce(changes, _):
        nonlocal sent
        means, sent = jax.jit(update)(jnp.stack(changes), sent)
        return means[0]

    expected = Sites(loss, sgd, OUTER, 2, first, 2, reduce).run(batches)
    step = gr.TrainStep(loss, gr.LocalSteps(sgd, 2, outer=OUTER), reducer, mesh=mesh_of(2))
    found = step.params(train(step, step.init(first), batches)[0])
    # A value at the border between two codes may round either way.
    assert np.mean(np.abs(found - expected.shared) < 1e-3) > 0.99


@pytest.mark.parametrize("layout", cases(*LAYOUTS, quick=["fsdp over another axis"]))
def test_only_the_end_of_a_round_crosses_between_sites(layout):
    axes, over, specs, options = LAYOUTS[layout]
    with jax.set_mesh(mesh := grid_of((2, 4))):
        local = dataclasses.replace(LOCAL, over=over)
        step = gr.TrainStep(block_loss, local, Reducer(axes, compression="bf16"), **options)
        params = placed(block_params(64), mesh, specs)
        lowered = step.lower(step.init(params), block_batches(1, width=64)[0])
    # A site has four devices, so a collective among two or eight crosses between sites.
    in_round = compiled_collectives(lowered, where=lambda line: "/round/" not in line)
    at_end = compiled_collectives(lowered, where=lambda line: "/round/" in line)
    assert {size for *_, size in in_round} == {4}
    sent = sum(nbytes for _, _, nbytes, size in at_end if size != 4)
    model_bytes = sum(x.nbytes for x in params.values())
    assert model_bytes / 8 <= sent < 1.1 * model_bytes / 4  # Gathering two halves gives a whole.


def test_accumulation_counts_optimizer_steps_and_flush_ends_both():
    step, batches = two_sites(mlp_loss, accumulation_steps=2), mlp_batches(9)
    expected = Sites(mlp_loss, ADAM, OUTER, 3, mlp_params(), 2)
    for start in range(0, 9, 2):
        parts = zip(*(cut(batch, 2) for batch in batches[start : start + 2]), strict=True)
        expected.step([jax.tree.map(lambda *xs: np.concatenate(xs), *own) for own in parts])
    state, _ = train(step, step.init(mlp_params()), batches)
    assert_close(step.params(state), expected.shared)
    expected.end_round()
    assert_close(step.params(step.flush(state)), expected.shared)


@pytest.mark.slow
def test_sites_count_by_the_weight_of_their_whole_round():
    def loss(params, batch):
        return jnp.sum(mlp_errors(params, batch) * batch["real"]) / batch["real"].sum()

    counts = [(12, 2), (5, 0), (1, 7), (3, 0), (9, 0), (4, 0), (0, 0), (0, 0), (0, 0)]
    masks = [np.float32(np.arange(12) < np.array(each)[:, None]).ravel() for each in counts]
    batches = [{**x, "real": mask} for x, mask in zip(mlp_batches(9), masks, strict=True)]
    expected = Sites(loss, ADAM, OUTER, 3, mlp_params(), 2)
    for batch, each in zip(batches[:6], counts, strict=False):  # The last round has no weight.
        expected.step([x if x["real"].any() else None for x in cut(batch, 2)], np.array(each))
    step = two_sites(loss, step_options={"weight_fn": lambda batch: batch["real"].sum()})
    assert_close(step.params(train(step, step.init(mlp_params()), batches)[0]), expected.shared)


@pytest.mark.parametrize("loss_scale", cases(None, "dynamic", quick=[None]))
def test_a_site_skips_a_nan_by_itself(loss_scale):
    batches = mlp_batches(6)
    batches[2]["y"][-1] = batches[3]["y"][0] = np.nan  # first at the end of a round
    expected = Sites(mlp_loss, ADAM, OUTER, 3, mlp_params(), 2)
    for batch in batches:
        expected.step([x if np.isfinite(x["y"]).all() else None for x in cut(batch, 2)])
    step = two_sites(mlp_loss, step_options={"loss_scale": loss_scale})
    state, history = train(step, step.init(mlp_params()), batches)
    assert_close(step.params(state), expected.shared)
    assert [bool(metrics.skipped) for metrics in history] == [False] * 3 + [True] + [False] * 2
    if loss_scale:
        assert [int(metrics.loss_scale) for metrics in history] == [2**15] * 3 + [2**14] * 3


@pytest.mark.parametrize("compression", cases("none", "int4", quick=["none"]))
def test_a_site_whose_parameters_overflow_is_left_out_of_the_round(compression):
    local = gr.LocalSteps(optax.sgd(4), 2, outer=AVERAGING)
    step = two_sites(
        lambda w, x: jnp.sum(jnp.tanh(w - lax.stop_gradient(w))) * x.max(),
        local,
        compression=compression,
    )
    huge, plain = np.float32([8e37] * 4 + [1] * 4), np.float32([1] * 4 + [3] * 4)
    with pytest.warns(RuntimeWarning, match="round of local steps was thrown away"):
        state, history = train(step, step.init(np.zeros((4, 64), np.float32)), [huge, huge])
        state = step.flush(state)  # A warning waits for no step, so it may come one call late.
    assert [bool(metrics.skipped) for metrics in history] == [False, True]
    assert_close(step.params(state), np.full((4, 64), -8), rtol=0.02)
    state, history = train(step, state, [plain, plain])
    assert_close(step.params(state), np.full((4, 64), -8 - (8 + 24) / 2), rtol=0.02)
    assert not history[-1].skipped


def test_a_site_that_the_metrics_do_not_show_is_watched_too():
    step = gr.TrainStep(squared_error, gr.LocalSteps(optax.sgd(0.1), 4), mesh=mesh_of(2))
    with pytest.warns(RuntimeWarning, match="5 optimizer steps in a row were skipped at a site"):
        _, history = train(step, step.init(0.0), [np.float32([1, np.nan])] * 6)
    assert not any(metrics.skipped for metrics in history)


def test_model_state_is_averaged_once_a_round_and_replicas_get_their_own_keys():
    def loss(w, x, key, model_state):
        running = 0.5 * model_state["mean"] + 0.5 * lax.pmean(x.mean(), "model")
        changed = {"mean": running, "count": model_state["count"] + 1}
        return w * x.mean(), model_state | changed, jax.random.uniform(key)

    constants = {"mask": np.float32([-np.inf, 0.1]), "key": jax.random.key(1)}
    model_state = {"mean": np.float32(0), "count": np.int32(0), **constants}
    step = two_sites(loss, step_options={"has_aux": True})
    state = step.init(0.0, key=jax.random.key(0), model_state=model_state)
    state, history = train(step, state, [np.arange(8.0)] * 2)
    assert_same_bits(step.model_state(state), model_state)
    state, _ = step(state, np.arange(8.0))
    expected = {"mean": np.float32(3.5 * 0.875), "count": np.int32(3), **constants}
    assert_same_bits(step.model_state(state), expected)
    step_key = jax.random.fold_in(jax.random.key(0), 1)
    draws = [jax.random.uniform(jax.random.fold_in(step_key, i)) for i in range(8)]
    assert_same_bits(history[1].aux, np.stack(draws))


@pytest.mark.slow
def test_frozen_parameters_are_neither_copied_nor_stepped_and_local_ones_stay_apart():
    labels = {"hidden": "trained", "bias": "frozen", "out": "local"}
    parts = {"trained": optax.adam(0.01), "frozen": optax.set_to_zero(), "local": optax.sgd(0.1)}
    optimizer, batches = optax.partition(parts, labels), mlp_batches(4)
    outer = optax.chain(optax.add_decayed_weights(0.1), OUTER)
    reducer = Reducer(allreduce_filter={"hidden": True, "bias": True, "out": False})
    step = gr.TrainStep(mlp_loss, gr.LocalSteps(optimizer, 2, outer=outer), reducer)
    state, _ = train(step, step.init(mlp_params()), batches)

    only_trained = optax.partition(
        {**dict.fromkeys(parts, parts["frozen"]), "trained": outer}, labels
    )
    expected = Sites(mlp_loss, optimizer, only_trained, 3, mlp_params(), 8)
    for pair in (batches[:2], batches[2:]):
        local = [own["out"] for own in expected.run(pair).own]
        expected.end_round()
        expected.own = [expected.shared | {"out": x} for x in local]
    assert_close(step.params(state), expected.shared | {"out": np.stack(local)}, atol=1e-5)
    assert [name for name, x in state.site_params.items() if x is not None] == ["hidden"]


@pytest.mark.slow
@pytest.mark.parametrize("has_fast_axis", [False, True])
def test_sparse_gradients(has_fast_axis):
    def loss(params, ids):
        return jnp.mean(jnp.sin(gr.embedding_lookup(params["table"], ids)))

    first, batches = {"table": normal(0, 40, 4)}, [x["ids"] for x in block_batches(6)]
    local = gr.LocalSteps(gr.rowwise_adagrad(0.5), 3, outer=OUTER)
    options = {"rows": lambda ids: {"table": ids}}
    step = (
        two_sites(loss, local, options) if has_fast_axis else gr.TrainStep(loss, local, **options)
    )
    expected = Sites(loss, optax.adagrad(0.5), OUTER, 3, first, 2 if has_fast_axis else 8)
    found = step.params(train(step, step.init(first), batches)[0])
    assert_close(found, expected.run(batches).shared)


@pytest.mark.slow
def test_sixteen_bit_and_infinite_parameters():
    def loss(params, x):
        return jnp.sum(params["w"].astype(float) * x.mean()) + jnp.exp(params["mask"]).sum()

    first = {"w": jnp.zeros(4, jnp.bfloat16), "mask": jnp.array([-jnp.inf])}
    step = gr.TrainStep(loss, gr.LocalSteps(optax.sgd(0.25), 2, outer=optax.sgd(1, 0.5)))
    state, _ = train(step, step.init(first), [np.arange(8.0)] * 4)
    assert_same_bits(step.params(state), first | {"w": jnp.full(4, -1.75 * 2.5, jnp.bfloat16)})
    assert state.round.outer[0].trace["w"].dtype == jnp.float32


@pytest.mark.slow
def test_a_line_search_stays_within_its_site():
    lbfgs, batches = optax.lbfgs(), mlp_batches(2)
    step = two_sites(mlp_loss, gr.LocalSteps(lbfgs, 2, outer=AVERAGING))

    def on_one_device(site):
        alone = gr.TrainStep(mlp_loss, lbfgs, mesh=mesh_of(1))
        own = [cut(batch, 2)[site] for batch in batches]
        return jax.device_get(alone.params(train(alone, alone.init(mlp_params()), own)[0]))

    found = step.params(train(step, step.init(mlp_params()), batches)[0])
    assert_close(found, mean([on_one_device(0), on_one_device(1)]), atol=1e-4)


def first_step(loss=mlp_loss, local=LOCAL, reducer=None, maker=None):
    step = gr.TrainStep(loss, local, reducer)
    step((maker or step).init(mlp_params()), mlp_batches(1)[0])


FREEZING = optax.partition(
    {True: optax.set_to_zero(), False: optax.sgd(1)}, {"hidden": True, "bias": False, "out": False}
)
REFUSALS = {
    "every must be": lambda: gr.LocalSteps(ADAM, 0),
    "optimizer must be an optax": lambda: gr.LocalSteps(LOCAL, 2),
    "outer must be an optax": lambda: gr.LocalSteps(ADAM, 2, outer=0.7),
    "reduced twice": lambda: first_step(local=gr.LocalSteps(gr.DistributedOptimizer(ADAM), 2)),
    "over must name": lambda: first_step(local=gr.LocalSteps(ADAM, 2, over="host")),
    "exact within a site": lambda: two_sites(mlp_loss, gr.LocalSteps(ADAM, 2, over="model")),
    "mean=True and no degree": lambda: first_step(reducer=Reducer(mean=False)),
    "collective over 'data'": lambda: first_step(lambda *x: lax.pmean(mlp_loss(*x), "data")),
    "undo the averaging": lambda: first_step(
        local=gr.LocalSteps(optax.contrib.schedule_free_adamw(0.1), 2)
    ),
    "made for synchronous steps": lambda: first_step(maker=gr.TrainStep(mlp_loss, ADAM)),
    "made for local steps": lambda: first_step(local=ADAM, maker=gr.TrainStep(mlp_loss, LOCAL)),
    r"params\['hidden'\] is frozen": lambda: first_step(
        local=gr.LocalSteps(optax.sgd(1), 2),
        maker=gr.TrainStep(mlp_loss, gr.LocalSteps(FREEZING, 2)),
    ),
}


def test_it_goes_outermost():
    with pytest.raises(AttributeError, match="It goes outermost"):
        optax.chain(optax.clip(1), LOCAL)


@pytest.mark.slow
def test_a_weight_that_is_not_finite_costs_only_its_own_step():
    local = gr.LocalSteps(optax.sgd(1), 2, outer=AVERAGING)
    step = gr.TrainStep(
        lambda w, x: w * x[0, 0], local, weight_fn=lambda x: x[0, 1], mesh=mesh_of(2)
    )
    batches = np.float32([[[1, 1], [8, 1]], [[1, 1], [8, np.nan]]])
    assert_close(step.params(train(step, step.init(0.0), batches)[0]), (2 * -2 + 1 * -8) / 3)


@pytest.mark.parametrize("message", REFUSALS)
def test_refusals(message):
    with pytest.raises((TypeError, ValueError), match=message):
        REFUSALS[message]()
