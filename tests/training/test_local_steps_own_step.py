"""`LocalSteps` in a `DistributedOptimizer`, against its definition in plain optax."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from models import mlp_batches, mlp_loss, mlp_params
from reference.local_steps import Sites, cut
from replicas import (
    MODES,
    agreed,
    assert_close,
    cases,
    mapped,
    normal,
    several_devices,
    traced_collectives,
)

import gradreduce as gr

pytestmark = several_devices
ADAM, OUTER = optax.adam(0.01, eps=1e-3), optax.sgd(0.7, 0.9, nesterov=True)
LOCAL = gr.LocalSteps(ADAM, 3, outer=OUTER)


def step_with(optimizer, loss=mlp_loss, **keywords):
    def step(params, state, batch):
        extra = {name: function(batch) for name, function in keywords.items()}
        updates, state = optimizer.update(jax.grad(loss)(params, batch), state, params, **extra)
        return optax.apply_updates(params, updates), state

    return step


def trained(step, optimizer, batches, shape, params=None):
    params = mlp_params() if params is None else params
    carry = params, optimizer.init(params)
    carry = jax.tree.map(lambda x: np.broadcast_to(x, (*shape, *x.shape)), carry)
    for batch in batches:
        parts = jax.tree.map(lambda x: x.reshape(*shape, -1, *x.shape[1:]), batch)
        carry = jax.device_get(step(*carry, parts))
    return carry


def stacked(trees):
    return jax.tree.map(lambda *xs: np.stack(xs), *trees)


@pytest.mark.parametrize("mode", cases(*MODES, quick=["checked"]))
def test_it_follows_the_definition_and_skips_a_nan(mode):
    optimizer, batches = gr.DistributedOptimizer(LOCAL), mlp_batches(7)
    batches[2]["y"][0] = np.nan
    params, state = trained(mapped(step_with(optimizer), mode, 4), optimizer, batches, [4])
    expected = Sites(mlp_loss, ADAM, OUTER, 3, mlp_params(), 4)
    for batch in batches:
        expected.step([x if np.isfinite(x["y"]).all() else None for x in cut(batch, 4)])
    assert_close(params, stacked(expected.own))
    assert_close(agreed(state.shared), expected.shared)


@pytest.mark.slow
@pytest.mark.parametrize("compression", ["none", "int8"])
def test_two_levels_with_accumulation_and_weights(compression):
    reducer = gr.DistributedGradReducer(
        ("site", "device"), compression=compression, compress_over="site", accumulation_steps=2
    )
    optimizer, batches = gr.DistributedOptimizer(LOCAL, reducer), mlp_batches(12)
    step = step_with(optimizer, weight=lambda _: 1 + 2 * jax.lax.axis_index("site"))
    step = jax.jit(jax.vmap(jax.vmap(step, axis_name="device"), axis_name="site"))
    params, _ = trained(step, optimizer, batches, [2, 3])
    expected = Sites(mlp_loss, ADAM, OUTER, 3, mlp_params(), 2)
    for pair in zip(batches[::2], batches[1::2], strict=True):
        parts = zip(*(cut(batch, 2) for batch in pair), strict=True)
        joined = [jax.tree.map(lambda *xs: np.concatenate(xs), *own) for own in parts]
        expected.step(joined, np.array([1, 3]))
    found = jax.tree.map(lambda x: x[1, 2], params)
    assert_close(found, expected.shared, atol=1e-5 if compression == "none" else 2e-3)


@pytest.mark.parametrize("mode", ["checked", "unchecked"])
def test_every_collective_waits_for_the_end_of_a_round_and_frozen_leaves_are_not_sent(mode):
    labels = {"hidden": "frozen", "bias": "trained", "out": "trained"}
    inner = optax.partition({"frozen": optax.set_to_zero(), "trained": ADAM}, labels)
    optimizer = gr.DistributedOptimizer(gr.LocalSteps(inner, 3, outer=OUTER))
    carry = trained(None, optimizer, [], [2])
    traced = mapped(step_with(optimizer), mode, 2).trace(*carry, stacked(mlp_batches(2)))
    found = traced_collectives(traced.jaxpr)
    assert all(branches[:1] == (1,) for *_, branches in found)
    assert 24 <= max(size for _, size, _ in found) < 20 * 24


def test_a_frozen_leaf_is_not_sent_compressed_either():
    inner = optax.partition({0: optax.set_to_zero(), 1: optax.sgd(1)}, [0, 1])
    reducer = gr.DistributedGradReducer(compression="int2")
    optimizer = gr.DistributedOptimizer(gr.LocalSteps(inner, 3), reducer)
    carry = trained(None, optimizer, [], [2], [normal(0, 512, 512), normal(1, 8)])
    step = step_with(optimizer, lambda params, x: params[0].sum() * params[1].sum() * x)
    traced = mapped(step, "checked", 2).trace(*carry, np.ones(2, np.float32))
    assert max(size for _, size, _ in traced_collectives(traced.jaxpr)) == 8
    assert jax.tree.structure(traced.out_info) == jax.tree.structure(carry)


def test_updates_keep_the_dtype_of_the_parameters():
    optimizer = gr.DistributedOptimizer(gr.LocalSteps(optax.sgd(1), 2, outer=optax.sgd(1)))

    def steps(grad):
        params = jnp.ones(3, jnp.bfloat16)
        state = optimizer.init(params)
        for _ in range(2):
            updates, state = optimizer.update(grad, state, params)
            params += updates  # as equinox.apply_updates does, with no cast
        return params

    found = mapped(steps, "vmap", 2)(jnp.bfloat16([[1] * 3, [2] * 3]))
    assert found.dtype == jnp.bfloat16 and (found == -2).all()


@pytest.mark.slow
def test_sparse_updates_become_dense():
    def loss(params, ids):
        return jnp.mean(jnp.sin(gr.embedding_lookup(params["table"], ids)))

    def step(params, state, ids):
        _, grads = gr.sparse_value_and_grad(loss, lambda ids: {"table": ids})(params, ids)
        updates, state = optimizer.update(grads, state, params)
        return gr.apply_updates(params, updates), state

    optimizer = gr.DistributedOptimizer(gr.LocalSteps(gr.rowwise_sgd(0.5), 2, outer=OUTER))
    first, batches = {"table": normal(0, 9, 4)}, [np.arange(i, i + 6, dtype="i") for i in range(3)]
    params, _ = trained(mapped(step, "pmap", 2), optimizer, batches, [2], first)
    assert_close(params, stacked(Sites(loss, optax.sgd(0.5), OUTER, 2, first, 2).run(batches).own))


def test_an_optimizer_with_a_collective_between_sites_is_refused():
    averaging = optax.stateless(lambda grads, _: jax.lax.pmean(grads, "data"))
    optimizer = gr.DistributedOptimizer(gr.LocalSteps(averaging, 2))
    with pytest.raises(ValueError, match="collective over 'data'"):
        trained(mapped(step_with(optimizer), "vmap", 2), optimizer, mlp_batches(1), [2])


def test_update_needs_the_parameters():
    optimizer = gr.DistributedOptimizer(LOCAL)
    with pytest.raises(ValueError, match="needs the parameters"):
        optimizer.update(mlp_params(), optimizer.init(mlp_params()))
