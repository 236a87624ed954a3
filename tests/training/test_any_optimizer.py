"""What optimizers and losses may do, and what is refused by name."""

import functools
import inspect
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from models import compiled_collectives, train
from optax import contrib
from replicas import agreed, assert_close, mesh_of, normal, run, several_devices

import gradreduce as gr

pytestmark = several_devices
Reducer = gr.DistributedGradReducer
SGD = optax.sgd(0.1)
PARAMS, BATCHES = {"w": normal(0, 4, 3), "b": normal(1, 3)}, [normal(2, 8, 4), normal(3, 8, 4)]


def loss(params, x):
    return jnp.mean(jnp.cos(x @ params["w"] + params["b"]) + 1)


def linear(w, x):
    return w * x.mean()


def trained(loss, optimizer, params=0.0, batches=(np.ones(8),), reducer=None, **options):  # noqa: B008
    step = gr.TrainStep(loss, optimizer, reducer, **{"mesh": mesh_of(2), **options})
    return step.params(train(step, step.init(params), batches)[0])


def with_a_rate():
    """Each optimizer of optax that needs at most a learning rate."""
    for module in (optax, contrib):
        for name, make in inspect.getmembers(module, inspect.isfunction):
            options = inspect.signature(make).parameters
            needs = {name for name, x in options.items() if x.default is x.empty}
            if "learning_rate" in options and needs <= {"learning_rate"} and "scale_by" not in name:
                with warnings.catch_warnings(action="ignore"):  # Some are deprecated.
                    optimizer = make(learning_rate=0.05)
                yield name, optimizer


OPTIMIZERS = {
    **dict(with_a_rate()),
    "noisy_sgd": optax.noisy_sgd(0.1, key=0),
    "polyak_sgd": optax.polyak_sgd(),
    "mechanize": contrib.mechanize(SGD),
    "sam": contrib.sam(SGD, optax.chain(contrib.normalize(), SGD)),
    "opaque sam": contrib.sam(SGD, optax.chain(contrib.normalize(), SGD), opaque_mode=True),
    "plateau": optax.chain(SGD, contrib.reduce_on_plateau(patience=0)),
    "MultiSteps": optax.MultiSteps(optax.polyak_sgd(), 2),
    "hyperparams": optax.inject_hyperparams(optax.adam)(0.1),
    "flatten": optax.flatten(optax.adam(0.1)),
}
NEEDS = {
    "lbfgs": ("value", "grad", "value_fn"),
    "sophia": ("obj_fn",),
    "opaque sam": ("grad_fn",),
    **dict.fromkeys(["polyak_sgd", "momo", "momo_adam", "plateau", "MultiSteps"], ("value",)),
}


@pytest.mark.slow
@pytest.mark.parametrize(
    "names",
    [sorted(NEEDS), sorted(OPTIMIZERS.keys() - NEEDS.keys())],
    ids=["with keywords", "without"],
)
def test_all_of_optax_trains_as_on_one_device(names):
    """They are compiled as one optimizer, which keeps each one's updates in its state."""
    for name in names:
        jax.eval_shape(gr.TrainStep(loss, OPTIMIZERS[name], mesh=mesh_of(2)).init, PARAMS)

    def update(grads, state, params, **offered):
        needed = {name: {key: offered[key] for key in NEEDS.get(name, ())} for name in names}
        results = {x: OPTIMIZERS[x].update(grads, state[x][1], params, **needed[x]) for x in names}
        return jax.tree.map(lambda x: -0.1 * x, grads), results

    together = optax.GradientTransformationExtraArgs(
        lambda params: {name: (params, OPTIMIZERS[name].init(params)) for name in names}, update
    )

    @jax.jit
    def on_one_device(params, state, x):
        value, grad = jax.value_and_grad(loss)(params, x)
        whole = {"value_fn": lambda p: loss(p, x), "obj_fn": lambda p: loss(p, x)}
        extra = {"value": value, "grad": grad, "grad_fn": lambda p, _: jax.grad(loss)(p, x)}
        updates, state = update(grad, state, params, **whole, **extra)
        return optax.apply_updates(params, updates), state

    step = gr.TrainStep(loss, together, mesh=mesh_of(2))
    state = step.init(PARAMS)
    expected = gr.unreplicate((state.params, state.opt_state.inner))
    for x in BATCHES:
        expected, (state, _) = on_one_device(*expected, x), step(state, x)
    for name in names:
        assert_close(agreed(state.opt_state.inner[name][0]), expected[1][name][0], 1e-3, 1e-5)


@pytest.mark.parametrize("compression", ["none", pytest.param("topk", marks=pytest.mark.slow)])
def test_lookahead(compression):
    def distance(params, _):
        return (params.fast - 1) ** 2

    lookahead, pair = optax.lookahead(SGD, 2, 0.5), optax.LookaheadParams.init_synced(jnp.zeros(()))
    reducer = Reducer(compression=compression)
    assert_close(
        trained(distance, lookahead, pair, [np.ones(2)] * 2, reducer), pair._make([0.18] * 2)
    )
    optimizer = gr.DistributedOptimizer(lookahead, reducer)

    def two_steps(_, params=pair):
        state = optimizer.init(params)
        for _ in range(2):
            updates, state = optimizer.update(2 * (params.fast - 1), state, params)
            params = optax.apply_updates(params, updates)
        return params.slow

    assert_close(agreed(run(two_steps, np.ones(2))), 0.18)


def test_an_optimizer_gets_only_the_keywords_that_it_takes():
    def by_value(grads, state, params=None, *, value):
        return -value * grads, state

    def by_nothing(grads, state, params=None):
        return -grads, state

    for update, expected in [(by_value, -3), (by_nothing, 1)]:
        strict = optax.GradientTransformationExtraArgs(lambda _: (), update)
        assert (
            trained(lambda w, x: w + x.mean(), optax.chain(strict), 2.0, [np.full(2, 3.0)])
            == expected
        )


@pytest.mark.slow
def test_frozen_leaves_send_nothing_even_under_a_loss_scale():
    def sum_of_all(params, x):
        return jnp.sum(params["w"]) * x[0] + jnp.sum(params["base"]) * x[1]

    params, mask = {"w": np.zeros(4, "f"), "base": np.zeros(9999, "f")}, {"w": False, "base": True}
    for optimizer in (
        optax.selective_transform(SGD, freeze_mask=mask),
        optax.chain(optax.sgd(0.1, 0.9), optax.freeze(mask)),
    ):
        reducer = Reducer(accumulation_steps=2)
        step = gr.TrainStep(sum_of_all, optimizer, reducer, loss_scale=8, mesh=mesh_of(2))
        state, x = step.init(params), np.tile([1, np.inf], 2)
        assert list(state.opt_state.reducer.accumulated) == ["['w']"]
        assert max(size for _, _, size, _ in compiled_collectives(step.lower(state, x))) < 100
        state, _ = train(step, state, [x] * 2)
        assert_close(step.params(state), {**params, "w": np.full(4, -0.1)})


def test_a_frozen_leaf_counts_where_clipping_sees_it():
    optimizer = optax.chain(optax.clip_by_global_norm(1), optax.sgd(1), optax.freeze([False, True]))
    assert_close(trained(lambda p, x: 3 * p[0] + 4 * p[1], optimizer, [0.0, 0.0]), [-0.6, 0])


def reducing_backward(w, x):
    identity = jax.custom_vjp(lambda w: w)
    identity.defvjp(lambda w: (w, None), lambda _, grad: (Reducer()(grad),))
    return linear(identity(w), x)


WRAPPED = Reducer(mean=False).wrap(linear)
BY_HAND = optax.stateless(lambda grads, _: Reducer()(grads))
TWICE = {
    "partial": (functools.partial(WRAPPED), SGD),
    "jit and a penalty": (lambda w, x: jax.jit(WRAPPED)(w, x) + Reducer()(w**2), SGD),
    "a scan": (lambda w, x: jax.lax.map(lambda x: WRAPPED(w, x), x[None])[0], SGD),
    "a mirror": (lambda w, x: linear(gr.bprop.mirror(w, "data"), x), SGD),
    "a rule": (reducing_backward, SGD),
    "a chain": (linear, optax.chain(gr.DistributedOptimizer(SGD))),
    "a condition": (linear, optax.apply_if_finite(gr.DistributedOptimizer(SGD), 3)),
    "by hand": (linear, optax.chain(BY_HAND, SGD)),
}


@pytest.mark.parametrize("name", TWICE)
def test_reducing_twice_is_refused(name):
    with pytest.raises(TypeError, match="reduced twice"):
        trained(*TWICE[name], mesh=None)


@pytest.mark.parametrize(
    ("gradient", "inner"),
    [
        (jax.grad(WRAPPED), SGD),
        (lambda w, x: Reducer()(jax.jit(jax.grad(linear))(w, x)), SGD),
        (jax.grad(linear), optax.chain(gr.DistributedOptimizer(SGD))),
    ],
)
def test_a_distributed_optimizer_refuses_to_reduce_twice(gradient, inner):
    optimizer = gr.DistributedOptimizer(inner)
    with pytest.raises((TypeError, ValueError), match="reduced twice"):
        run(
            lambda x: optimizer.update(gradient(x, x), optimizer.init(x))[0],
            np.ones(2),
            mode="pmap",
        )


def test_a_loss_may_use_a_reducer_going_forward():
    assert_close(
        trained(lambda w, x: Reducer()(w * x.mean()) ** 2, SGD, 1.0, [np.arange(4.0)]), 0.55
    )


def with_a_largest_value(params, x):
    noted = jax.custom_vjp(lambda x, largest: x)
    noted.defvjp(lambda x, largest: (x, jnp.maximum(largest, x.max())), lambda new, g: (g, new))
    return noted(params["w"] * x, params["largest"]).mean()


def needs_more(grads, state, params=None, *, temperature):
    return grads, state


REFUSED = {
    "dpsgd": lambda: trained(loss, contrib.dpsgd(0.1, 1, 1, 0), PARAMS, BATCHES),
    "LookaheadParams.init_synced": lambda: trained(linear, optax.lookahead(SGD, 2, 0.5)),
    "ScaleByAdamState.*DistributedOptimizer.*temperature": lambda: trained(
        linear,
        optax.chain(optax.adam(1), optax.GradientTransformationExtraArgs(lambda _: (), needs_more)),
    ),
    "calls obj_fn": lambda: trained(
        linear, contrib.sophia(0.1), reducer=Reducer(accumulation_steps=2)
    ),
    r"params\['largest'\] is state": lambda: trained(
        with_a_largest_value, SGD, {"w": 1.0, "largest": 0.0}
    ),
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_cannot_work_is_refused_by_name(message):
    with pytest.raises((TypeError, ValueError), match=message):
        REFUSED[message]()


def test_flax_fp8_state_is_not_trained_like_a_weight():
    nn = pytest.importorskip("flax.linen")
    model = nn.Dense(2, dot_general_cls=nn.Fp8DirectDotGeneralOp)
    shapes = jax.eval_shape(model.init, jax.random.key(0), BATCHES[0])
    variables = jax.tree.map(lambda x: np.ones(x.shape, x.dtype), shapes)
    with pytest.raises(ValueError, match=r"_overwrite_with_gradient.*fp8"):
        trained(lambda variables, x: model.apply(variables, x).mean(), SGD, variables, BATCHES)
    optimizer = gr.DistributedOptimizer(SGD)
    with pytest.raises(ValueError, match="fp8"):
        run(lambda _: optimizer.update(variables, optimizer.init(variables)), np.ones(2))


@pytest.mark.parametrize("name", ["w", "slow"])
def test_a_local_leaf_is_not_mistaken_for_a_shared_one_of_the_same_name(name):
    params = {name: 0.0, "layer": {name: 0.0}}
    reducer = Reducer(allreduce_filter={name: False, "layer": True})
    optimizer = optax.chain(optax.clip_by_global_norm(1), SGD)
    with pytest.raises(ValueError, match="mixes leaves"):
        trained(
            lambda p, x: linear(p[name] + p["layer"][name], x), optimizer, params, reducer=reducer
        )


def through_a_ref(x):
    ref = jax.new_ref(jnp.zeros_like(x))
    ref[...] = x
    return ref[...]


def through_a_jitted_write(x):
    ref = jax.new_ref(jnp.zeros_like(x))
    jax.jit(jax.ref.set, static_argnums=1)(ref, (), x)
    return ref[...]


def through_a_callback(x):
    return jax.pure_callback(np.copy, jax.ShapeDtypeStruct(x.shape, x.dtype), x)


@pytest.mark.parametrize("detour", [through_a_ref, through_a_jitted_write, through_a_callback])
def test_a_gradient_that_takes_a_detour_is_not_taken_for_frozen(detour):
    optimizer = optax.stateless(lambda grads, _: [-grads[0], -detour(grads[1])])
    params = [np.zeros(2, np.float32)] * 2
    result = trained(lambda p, x: jnp.sum(p[0] + 2 * p[1]), optimizer, params)
    assert_close(result, [np.full(2, -1), np.full(2, -2)])


def test_an_optimizer_may_keep_a_part_of_its_state_on_each_replica():
    def update(grads, momentum, _):
        momentum = 0.5 * momentum + grads[jax.lax.axis_index("data")]
        return -jax.lax.all_gather(momentum, "data"), momentum

    optimizer = optax.GradientTransformation(lambda _: jnp.zeros(()), update)
    batches = [np.float32([[1, 2], [1, 2]])] * 2
    result = trained(lambda w, x: w @ x[0], optimizer, np.zeros(2, np.float32), batches)
    assert result.tolist() == [-2.5, -5]


def test_local_experts_get_the_sum_of_the_replicas_gradients():
    """Expert i lives on replica i, and gets the i-th token of every replica."""

    def loss(params, x):
        own = jax.lax.all_to_all(x, "data", 0, 0, tiled=True)
        return jax.lax.all_to_all(params["expert"] * own, "data", 0, 0, tiled=True).mean()

    x, reducer = np.float32([1, 2, 3, 4]), Reducer(allreduce_filter=False)
    of_mean_loss = x.reshape(2, 2).sum(0) / 4
    for optimizer, times in [(optax.sgd(1), 2), (optax.chain(optax.scale(1 / 2), optax.sgd(1)), 1)]:
        result = trained(loss, optimizer, {"expert": 0.0}, [x], reducer)
        assert_close(result["expert"], -times * of_mean_loss)
