"""Whatever plain jit can train, every layout can: a table of losses by layouts."""

import functools
import itertools
import os

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from jax.experimental import pallas
from jax.experimental.custom_partitioning import custom_partitioning
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from models import grid_of, placed, train, train_on_one_device
from replicas import assert_close, cases, normal, several_devices

import gradreduce as gr

pytestmark = [several_devices, pytest.mark.filterwarnings("ignore:jax.vmap cannot run")]
Reducer = gr.DistributedGradReducer
WIDTH = 8
PARAMS = {"w": normal(0, WIDTH, WIDTH) / 3, "layers": normal(1, 4, WIDTH, WIDTH) / 3}
BATCH = normal(2, 24, WIDTH)


def mesh():
    """Empty on one device, where the losses below state no sharding and have no collective."""
    return jax.sharding.get_abstract_mesh()


def pinned(x, *spec, concrete=False):
    if mesh().empty or mesh().manual_axes == mesh().axis_names:
        return x
    explicit, sharding = bool(mesh().explicit_axes), P(*spec)
    if concrete:
        sharding = NamedSharding(grid_of(tuple(mesh().shape.values()), explicit), sharding)
    return (jax.sharding.reshard if explicit else lax.with_sharding_constraint)(x, sharding)


def typed(*spec):
    return {"out_sharding": P(*spec)} if mesh().explicit_axes else {}


def product(x, w):
    return jnp.dot(x, w, **typed(None, None))


def whole(x):
    return pinned(x) if mesh().explicit_axes else x


def experts(p, x):
    choice = jnp.argmax(x[:, :4], 1)
    sizes = jnp.sum(choice == jnp.arange(4)[:, None], 1, jnp.int32)
    return lax.ragged_dot(x[jnp.argsort(choice)], whole(p["layers"]), sizes, **typed(None, None))


def callback(p, x):
    return product(jax.pure_callback(np.tanh, jax.ShapeDtypeStruct(x.shape, x.dtype), x), p["w"])


def partitioned(p, x):
    doubled = custom_partitioning(lambda x: 2 * x)
    doubled.def_partition(
        lambda mesh, args, result: (mesh, lambda x: 2 * x, result.sharding, (args[0].sharding,)),
        sharding_rule="i j -> i j",
    )
    return product(doubled(x), p["w"])


def kernel(p, x):
    def double(source, target):
        target[...] = 2 * source[...]

    call = pallas.pallas_call(double, jax.ShapeDtypeStruct(x.shape, x.dtype), interpret=True)
    return product(call(x), p["w"])


def groups(p, x):
    y = product(x, p["w"])
    if mesh().empty:
        return y
    alone = [[i] for i in range(lax.axis_size("data"))]
    return lax.psum(y, "data", axis_index_groups=alone)


def batch_norm(p, x):
    y = product(x, p["w"])
    return y - (y.mean(0) if mesh().empty else lax.pmean(y.mean(0), "data"))


def constraining_rules(p, x):
    sine = jax.custom_jvp(jnp.sin)
    sine.defjvp(lambda x, t: (sine(*x), pinned(jnp.cos(*x) * t[0], "data")))
    doubled = jax.custom_vjp(lambda x: 2 * x)
    doubled.defvjp(lambda x: (2 * x, None), lambda _, g: (pinned(2 * g, "data"),))
    return sine(doubled(pinned(product(x, p["w"]), "data")))


def constraining_experts(p, x):
    return pinned(experts(p, x), "data", "model")


def concrete_mesh(p, x):
    return pinned(product(x, p["w"]), None, "model", concrete=True)


def positive(p):
    w = whole(p["w"])
    return w @ w.T + 2 * jnp.eye(WIDTH)


def solve(p, x):
    return jnp.linalg.solve(positive(p), x.T)


def conjugate_gradients(p, x):
    return jax.scipy.sparse.linalg.cg(positive(p), jnp.ones(WIDTH), tol=1e-7)[0] * x


def exponential(p, x):
    return x @ jax.scipy.linalg.expm(whole(p["w"]))


def reference(p, x):
    ref = jax.new_ref(product(x, p["w"]))
    ref[...] += x
    return ref[...]


def inner_map(p, x, **options):
    if mesh().empty:
        return x @ p["w"]
    specs = {"in_specs": (P(None, "model"), P("model")), "out_specs": P()}
    mapped = jax.shard_map(lambda x, w: lax.psum(x @ w, "model"), **specs, **options)
    return mapped(pinned(x, None, "model"), pinned(p["w"], "model"))


def inner_map_with_a_collective(p, x):
    if mesh().empty:
        return batch_norm(p, x)
    specs = {"in_specs": P(None, "model"), "out_specs": P(None, "model"), "check_vma": False}
    centre = jax.shard_map(
        lambda y: y - lax.pmean(y.mean(0), "data"), **specs, axis_names={"model"}
    )
    return centre(pinned(product(x, p["w"]), None, "model"))


def scanned(p, x):
    @jax.checkpoint
    def layer(x, w):
        return x + jax.nn.relu(product(x, w)), None

    return jax.jit(lambda layers: lax.scan(layer, x, layers)[0])(whole(p["layers"]).mT)


def branches(p, x):
    return lax.cond(x.max() < 99, lambda: product(x, p["w"]), lambda: x)


LOSSES = {
    **{
        f.__name__: f
        for f in (
            *(experts, callback, partitioned, kernel, groups, batch_norm, constraining_rules),
            *(constraining_experts, concrete_mesh, solve, conjugate_gradients, exponential),
            *(reference, inner_map_with_a_collective, scanned, branches),
        )
    },
    "inner_map": functools.partial(inner_map, axis_names={"model"}),
    "unchecked_inner_map": functools.partial(inner_map, axis_names={"model"}, check_vma=False),
    "inner_map_over_all_axes": inner_map,
}
TENSOR = {"w": P(None, "model"), "layers": P(None, None, "model")}
FSDP = {"w": P("data"), "layers": P(None, "data")}
BOTH = {"w": P("data", "model"), "layers": P(None, "data", "model")}


def by_train_step(loss, params, **options):
    step = gr.TrainStep(loss, optax.sgd(1, momentum=0.5), **options)
    state, metrics = step(step.init(params), BATCH)
    return metrics.loss, jax.tree.map(np.subtract, PARAMS, jax.device_get(step.params(state)))


def by_value_and_grad(loss, params, compression="none"):
    return jax.jit(gr.value_and_grad(loss, Reducer(compression=compression)))(params, BATCH)


def by_local_steps(loss, params, **options):
    """With one step a round and plain averaging, SGD takes the synchronous step."""
    local = gr.LocalSteps(optax.sgd(1), 1, outer=optax.sgd(1), over="data")
    step = gr.TrainStep(loss, local, **options)
    state, _ = step(step.init(params), BATCH)
    return jax.tree.map(np.subtract, PARAMS, jax.device_get(step.params(state)))


LAYOUTS = {
    "replicated": ((4, 2), P(), by_train_step),
    "tensor": ((4, 2), TENSOR, by_train_step),
    "fsdp": ((4, 2), FSDP, by_train_step),
    "both": ((4, 2), BOTH, by_train_step),
    "shard_optimizer": ((4, 2), P(), functools.partial(by_train_step, shard_optimizer=True)),
    "one replica": ((1, 8), TENSOR, by_train_step),
    "value_and_grad": ((4, 2), BOTH, by_value_and_grad),
    "fp16 value_and_grad": ((4, 2), FSDP, functools.partial(by_value_and_grad, compression="fp16")),
}


def table():
    """Each loss meets half of the layouts, and each layout half of the losses.

    Auto and Explicit axes alternate. GRADIENT_TABLE=whole runs every cell on both.
    """
    is_whole = os.environ.get("GRADIENT_TABLE") == "whole"
    for (i, name), (j, layout) in itertools.product(enumerate(LOSSES), enumerate(LAYOUTS)):
        marks = [pytest.mark.slow] if (i - j) % 18 else []
        chosen = [] if (i + j) % 2 else [(i + j) % 4 == 0]
        for explicit in (False, True) if is_whole else chosen:
            label = f"{name}-{layout}-{'explicit' if explicit else 'auto'}"
            yield pytest.param(name, layout, explicit, marks=marks, id=label)


def loss_of(name):
    return lambda params, x: jnp.mean(jnp.cos(LOSSES[name](params, x) + 1))


@functools.cache
def on_one_device(name):
    return jax.jit(jax.value_and_grad(loss_of(name)))(PARAMS, BATCH)


@pytest.mark.parametrize(("name", "layout", "explicit"), list(table()))
def test_the_gradient_is_one_devices(name, layout, explicit):
    expected, (shape, specs, run) = on_one_device(name), LAYOUTS[layout]
    with jax.set_mesh(grid_of(shape, explicit)):
        found = run(loss_of(name), placed(PARAMS, jax.sharding.get_mesh(), specs))
    assert_close(found, expected, atol=3e-4 if "fp16" in layout else 1e-5)


@pytest.mark.parametrize("way", cases("constraint", "jit", "device_put", quick=["constraint"]))
def test_a_sharding_with_its_own_mesh_needs_no_split_parameter(way):
    own = NamedSharding(grid := grid_of((4, 2)), P(None, "model"))
    place = {
        "constraint": lambda x: lax.with_sharding_constraint(x, own),
        "jit": jax.jit(lambda x: x, out_shardings=own),
        "device_put": lambda x: jax.device_put(x, own),
    }[way]
    found = by_train_step(lambda p, x: jnp.mean(jnp.cos(place(x @ p["w"]) + 1)), PARAMS, mesh=grid)
    assert_close(found, on_one_device("concrete_mesh"), atol=1e-5)


CROSSING_SITES = "groups", "batch_norm", "inner_map_with_a_collective"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "explicit"),
    [(name, i % 2 == 0) for i, name in enumerate(LOSSES) if name not in CROSSING_SITES],
)
def test_local_steps_take_any_loss_that_stays_within_its_site(name, explicit):
    with jax.set_mesh(grid_of((4, 2), explicit)):
        found = by_local_steps(loss_of(name), placed(PARAMS, jax.sharding.get_mesh(), TENSOR))
    assert_close(found, on_one_device(name)[1], atol=1e-5)


@pytest.mark.parametrize("explicit", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_shard_map_over_the_replicas_is_refused(explicit):
    def loss(w, x):
        return jax.shard_map(jnp.sin, in_specs=P("data"), out_specs=P("data"))(
            pinned(x * w, "data")
        ).mean()

    with jax.set_mesh(grid_of((4, 2), explicit)), pytest.raises(ValueError) as caught:
        gr.value_and_grad(loss, Reducer())(1.0, np.ones(32 if explicit else 24, np.float32))
    caught.match("Leave them out of its specs")


AXES = "data", "model"
SHIFTS = {
    "gather": (lambda y: lax.all_gather(y, AXES).sum(0), lambda y: y.sum(0) + 0 * y),
    "shift": (
        lambda y: lax.ppermute(y, "data", [(0, 1), (1, 2), (2, 3)]),
        lambda y: jnp.concatenate([0 * y[:2], y[:-2]]),
    ),
}


@pytest.mark.parametrize("name", SHIFTS)
def test_collectives_that_vmap_refuses_train_under_fsdp(name):
    def loss(exchange, w, x):
        return jnp.mean(jnp.sin(exchange(x @ w) + x))

    (collective, on_stack), w = SHIFTS[name], PARAMS["w"]
    expected = jax.grad(loss, 1)(on_stack, w, BATCH.reshape(8, 3, WIDTH))
    grad_fn = gr.value_and_grad(functools.partial(loss, collective), Reducer(AXES))
    assert_close(grad_fn(placed(w, grid_of((4, 2)), P(AXES)), BATCH)[1], expected)


def mixture_loss(params, batch):
    """Each token goes to the one of four two-layer experts that the router finds likeliest."""
    x, y = batch
    chances = jax.nn.softmax(x @ params["router"])
    choice = chances.argmax(1)
    order, sizes = jnp.argsort(choice), jnp.bincount(choice, length=4)
    hidden = jax.nn.relu(lax.ragged_dot(x[order], params["up"], sizes))
    outputs = lax.ragged_dot(hidden, params["down"], sizes) * chances.max(1)[order, None]
    return jnp.mean((outputs - y[order]) ** 2)


@pytest.mark.slow
@pytest.mark.parametrize(("axis", "compression"), [("data", "none"), ("model", "int4")])
def test_a_mixture_of_experts_trains(axis, compression):
    shapes = {"router": (WIDTH, 4), "up": (4, WIDTH, 32), "down": (4, 32, WIDTH)}
    first = {name: normal(i, *shape) / 4 for i, (name, shape) in enumerate(shapes.items())}
    inputs = [normal(i, 64, WIDTH) for i in range(150)]
    batches = [(x, np.where(x[:, :1] > 0, x, -np.roll(x, 1, 1))) for x in inputs]
    adam = optax.adam(0.02)
    _, expected = train_on_one_device(mixture_loss, adam, first, batches)
    specs = {"router": P(), "up": P(None, axis), "down": P(None, axis)}
    step = gr.TrainStep(mixture_loss, adam, Reducer(compression=compression))
    _, history = train(step, step.init(placed(first, grid_of((2, 4)), specs)), batches)
    losses = [metrics.loss for metrics in history]
    assert_close(losses[:5], expected[:5], rtol=1e-4 if compression == "none" else 0.02)
    assert np.mean(losses[-20:]) < min(0.2 * losses[0], 1.25 * np.mean(expected[-20:]))
