"""What a sharded step holds and sends, beside plain jit, and that it is still right."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from models import compiled_collectives, grid_of, placed, train
from replicas import assert_close, cases, normal, several_devices

import gradreduce as gr

pytestmark = [several_devices, pytest.mark.filterwarnings("error:jax.vmap cannot run")]
Reducer = gr.DistributedGradReducer
ADAM = optax.adam(1e-3)
LAYERS, BATCH = normal(0, 32, 128, 128) / 128, normal(1, 16, 128)


@jax.custom_vjp
def squashed(x):
    return jnp.tanh(x)


squashed.defvjp(lambda x: (jnp.tanh(x),) * 2, lambda y, g: (g * (1 - y * y),))


def scanned(layers, x):
    layer = jax.checkpoint(lambda h, w: (h + squashed(jax.nn.relu(h @ w)), None))
    return jnp.mean(lax.scan(layer, x, layers)[0] ** 2)


def prepared(layers, x):
    """As Flax's layers do: jitted, with the stack scaled, transposed and cast, and a penalty."""
    return jax.jit(scanned)((layers / 2).mT.astype(jnp.bfloat16), x) + 1e-3 * jnp.sum(layers**2)


def indexed(layers, x):
    masked = layers * (jnp.arange(128) % 7 > 0)
    layer = jax.checkpoint(lambda i, h: h + jnp.tanh(h @ masked[i]))
    return jnp.mean(lax.fori_loop(0, len(layers), layer, x) ** 2)


def temporaries(lowered):
    return lowered.compile().memory_analysis().temp_size_in_bytes / LAYERS.nbytes


def jitted(gradient, layers, x):
    def step(layers, moments, x):
        grads = gradient(layers, x)[1]
        updates, moments = ADAM.update(grads, moments)
        return layers + updates, moments, optax.tree.norm(grads)

    return jax.jit(step, donate_argnums=(0, 1)).lower(layers, ADAM.init(layers), x)


OPTIONS = {
    "plain": {},
    "weights and a loss scale": {"weight_fn": len, "loss_scale": 8},
    "bf16": {"reducer": Reducer(compression="bf16")},
}


@pytest.mark.parametrize(
    ("loss", "options", "explicit"),
    cases(
        (scanned, "plain", False),
        (scanned, "bf16", True),
        (scanned, "weights and a loss scale", False),
        (prepared, "plain", False),
        (indexed, "plain", False),
        quick=[(scanned, "plain", False)],
    ),
)
def test_fsdp_holds_what_plain_jit_does(loss, options, explicit):
    with jax.set_mesh(mesh := grid_of((8,), explicit)):
        layers, x = placed((LAYERS, BATCH), mesh, (P(None, "data"), P("data")))
        plain = temporaries(jitted(jax.value_and_grad(loss), layers, x))
        step = gr.TrainStep(loss, ADAM, **OPTIONS[options])
        state = step.init(layers)
        assert temporaries(step.lower(state, x)) < min(1.5 * plain + 0.1, 0.6)
        moment = step.opt_state(step(state, x)[0])[0].mu
    expected = jax.jit(jax.grad(loss))(LAYERS, BATCH)
    error = 1e-5 if loss is not prepared and options != "bf16" else 0.01
    assert np.linalg.norm(10 * np.asarray(moment) - expected) < error * np.linalg.norm(expected)


@pytest.mark.parametrize(
    ("compression", "spec"),
    cases(
        ("none", P(None, "data")),
        ("bf16", P(None, None, "data")),
        ("fp16", P()),
        quick=[("bf16", P(None, None, "data"))],
    ),
)
def test_value_and_grad_reduces_layer_by_layer_where_jit_hides_the_sharding(compression, spec):
    grad_fn = gr.value_and_grad(scanned, Reducer(compression=compression, mean=False))
    with jax.set_mesh(mesh := grid_of((8,))):
        layers, x = placed((LAYERS, BATCH), mesh, (spec, P("data")))
        plain = temporaries(jitted(jax.value_and_grad(scanned), layers, x))
        lowered = jitted(grad_fn, layers, x)
        grads = jax.jit(grad_fn)(layers, x)[1]
    assert temporaries(lowered) < 1.5 * plain
    expected = 8 * jax.jit(jax.grad(scanned))(LAYERS, BATCH)
    assert np.linalg.norm(np.asarray(grads) - expected) < 0.01 * np.linalg.norm(expected)
    found = compiled_collectives(lowered)
    wide = [size for name, dtype, size, _ in found if dtype == "f32" and name != "all-gather"]
    assert (max(wide, default=0) < 100) == (compression != "none")


@pytest.mark.parametrize("product", [False, True])
def test_no_sum_is_moved_past_what_differs_between_replicas(product):
    def chosen(layers, x):
        order = (jnp.arange(3) + x[0].argmax()) % 4
        return jnp.mean(lax.scan(lambda h, i: (jnp.tanh(h @ layers[i]), None), x, order)[0] ** 2)

    def scaled(layers, x):
        return scanned(layers * x.mean(), x)

    loss, layers, x = scaled if product else chosen, normal(0, 4, 8, 8) / 3, normal(1, 8, 8)
    expected = jax.grad(lambda w: jax.vmap(loss, (None, 0))(w, x[:, None]).mean())(layers)
    given = placed(layers, grid_of((8,)), P(None, "data"))
    assert_close(gr.value_and_grad(loss, Reducer())(given, x)[1], expected)


@pytest.mark.slow
def test_an_overflow_in_one_layer_of_one_replica_is_skipped():
    step = gr.TrainStep(scanned, optax.sgd(1), loss_scale=gr.DynamicLossScale(8))
    spoilt = np.where(np.arange(16)[:, None] == 3, np.inf, BATCH)
    state, metrics = step(step.init(placed(LAYERS, grid_of((8,)), P(None, "data"))), spoilt)
    assert metrics.skipped and metrics.loss_scale == 4
    assert_close(step.params(state), LAYERS, 0, 0)


@pytest.mark.slow
def test_int4_in_the_recommended_layout_needs_less_than_a_copy():
    mesh = grid_of((2, 4))
    layers, x = placed((LAYERS, BATCH), mesh, (P(None, "model"), P(("data", "model"))))
    step = gr.TrainStep(scanned, ADAM, Reducer(compression="int4"))
    assert temporaries(step.lower(step.init(layers), x)) < 0.8


def hosts_and_chips():
    return Mesh(np.reshape(jax.devices(), (4, 2)), ("host", "chip"))


def dense(w, x):
    return jnp.mean(jnp.tanh(x @ w) ** 2)


def test_shard_optimizer_adds_the_axes_that_a_weight_is_not_split_over():
    w = placed(LAYERS[0], hosts_and_chips(), P("chip"))
    step = gr.TrainStep(dense, ADAM, Reducer(("host", "chip")), shard_optimizer=True)
    state, _ = step(step.init(w), BATCH)
    held = sum(x.addressable_shards[0].data.nbytes for x in jax.tree.leaves(state))
    assert held / w.nbytes == pytest.approx(0.75, rel=0.01)
    assert_close(10 * step.opt_state(state)[0].mu, jax.grad(dense)(LAYERS[0], BATCH), atol=1e-8)


def floats_between_hosts(lowered):
    """The bytes of float32 collectives. Only a host's two chips make a group of two."""
    found = compiled_collectives(lowered)
    return sum(size for _, dtype, size, group in found if dtype in ("f32", "u32") and group != 2)


@pytest.mark.filterwarnings("ignore:.*keeps a copy of its own")
@pytest.mark.parametrize(
    ("spec", "shard_optimizer"),
    cases((P(), True), (P("chip"), False), (P(("host", "chip")), True), quick=[(P(), True)]),
)
def test_only_compressed_bytes_cross_the_slow_axis(spec, shard_optimizer):
    def loss(w, x, base):
        return dense(w + base, x)

    mesh, whole = hosts_and_chips(), normal(0, 128, 512) / 32
    w, base = placed((whole, 0 * whole), mesh, spec)
    reducer = Reducer(("host", "chip"), compression="int8", compress_over="host")
    step = gr.TrainStep(
        loss, optax.sgd(1, 0.9), reducer, mesh=mesh, shard_optimizer=shard_optimizer
    )
    state = step.init(w)
    assert floats_between_hosts(step.lower(state, BATCH, base)) < whole.nbytes / 32
    trace = state.opt_state.inner[0].trace
    assert trace.addressable_shards[0].data.nbytes == whole.nbytes / 2
    after = step.params(step(state, BATCH, base)[0])
    assert after.sharding.is_equivalent_to(NamedSharding(mesh, spec), 2)
    expected = jax.grad(dense)(whole, BATCH)
    assert np.linalg.norm(whole - np.asarray(after) - expected) < 0.03 * np.linalg.norm(expected)


@pytest.mark.parametrize("explicit", [False, True])
def test_sharding_that_compress_over_rules_out_is_warned_of(explicit):
    mesh, reducer = grid_of((8,), explicit), Reducer(compression="bf16", compress_over="data")
    with pytest.warns(UserWarning, match="params is split over.*a copy of its own"):
        gr.TrainStep(dense, ADAM, reducer).init(placed(LAYERS[0], mesh, P("data")))
    with pytest.warns(UserWarning, match="shard_optimizer has no effect"):
        gr.TrainStep(dense, ADAM, reducer, shard_optimizer=True).init(LAYERS[0])


def test_one_device_copies_nothing_that_plain_jit_does_not():
    mesh = Mesh(np.array(jax.devices()[:1]), ("data",))
    step = gr.TrainStep(dense, ADAM, mesh=mesh)
    state, _ = train(step, step.init(LAYERS[0]), [BATCH])
    plain = temporaries(jitted(jax.value_and_grad(dense), LAYERS[0], BATCH))
    assert temporaries(step.lower(state, BATCH)) < 1.05 * plain
    assert not re.search(r"128,128\]\S* copy\(", step.lower(state, BATCH).compile().as_text())


def test_only_what_vmap_cannot_run_makes_fsdp_gather_the_model():
    def transformer(w, ids, key):
        x = jax.nn.standardize(w[ids] + jnp.sin(jnp.arange(128)))
        heads = jnp.split((x @ w).reshape(*ids.shape, 4, 32), 4, 2)[:3]
        x += jnp.tile(jax.nn.dot_product_attention(*heads, is_causal=True)[:, :, 0], 4)
        x = jax.nn.gelu(x) * jax.random.bernoulli(key, 0.9, x.shape)
        x = checkpoint_name(x, "hidden") + lax.top_k(lax.stop_gradient(x), 1)[0].cumsum(1)
        return optax.softmax_cross_entropy_with_integer_labels(x @ w.T, ids).mean()

    def experts(w, ids, key):
        return lax.ragged_dot(w[ids[0]], w[None], jnp.int32([4])).sum()

    def lower(loss):
        step = gr.TrainStep(loss, ADAM)
        state = step.init(placed(LAYERS[0], grid_of((8,)), P("data")), key=jax.random.key(0))
        return step.lower(state, np.ones((8, 4), np.int32))

    lower(transformer)  # A warning is an error in this file.
    with pytest.warns(UserWarning, match="cannot run ragged_dot.*an axis of the mesh"):
        lower(experts)
