import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P
from replicas import agreed, assert_close, mesh_of, normal, run, traced_collectives

import gradreduce as gr
from gradreduce import bprop

STEPS = 3


def loss(params, x):
    return jnp.sum(jnp.tanh(x @ params["w"]) ** 2)


def mini_step(params, z, step, x, steps=STEPS, **options):
    def mirrored(params):
        last = step == steps
        return loss(bprop.mirror_mini_step(params, z, "data", do_mirror=last, **options), x)

    grads = jax.grad(mirrored)(params)
    return jax.tree.map(lambda z, g: jnp.where(step == steps, g, z + g), z, grads)


def counted_step(params, z, step, x, steps=STEPS, **options):
    def mirrored(params):
        window = {"grad_accumulation_step": steps, **options}
        return loss(bprop.mirror_counted_step(params, step, z, "data", **window), x)

    return jax.tree.map(jnp.add, z, jax.grad(mirrored)(params))


def static_window(micro_step, params, xs, **options):
    z = jax.tree.map(jnp.zeros_like, params)
    for step, x in enumerate(xs, start=1):
        z = micro_step(params, z, step, x, **options)
    return z


def traced_window(micro_step, params, xs, **options):
    def body(z, inputs):
        return micro_step(params, z, *inputs, **options), None

    steps = jnp.arange(1, STEPS + 1)
    return jax.lax.scan(body, jax.tree.map(jnp.zeros_like, params), (steps, xs))[0]


@pytest.mark.parametrize(
    ("count", "mode"),
    [
        (3, "checked"),
        pytest.param(2, "vmap", marks=pytest.mark.slow),
        pytest.param(1, "pmap", marks=pytest.mark.slow),
        pytest.param(8, "unchecked", marks=pytest.mark.slow),
    ],
)
def test_micro_steps_equal_one_large_batch(count, mode):
    params, xs = {"w": normal(0, 3, 2)}, normal(1, count, STEPS, 4, 3)

    def every_form(xs):
        local = gr.per_replica(jax.tree.map(jnp.asarray, params), "data")

        def plain(params, **options):
            return jax.grad(lambda p: loss(bprop.mirror(p, "data", **options), xs))(params)

        return {
            (1, "mirror"): plain(params),
            (count, "mirror of a local value"): plain(local, mean_flag=True),
            (5, "mirror"): plain(params, mean_flag=True, dev_num=5),
            (count, "static"): static_window(mini_step, local, xs, mean_flag=True),
            (1, "traced"): traced_window(mini_step, local, xs),
            (1, "counted, static"): static_window(counted_step, local, xs),
            (count, "counted, traced"): traced_window(counted_step, local, xs, mean_flag=True),
        }

    whole = jax.grad(loss)(params, xs)["w"]
    for (divisor, name), grads in run(every_form, xs, mode=mode).items():
        assert_close(grads["w"], np.stack([whole / divisor] * count), atol=1e-5)
        if "counted" not in name:
            agreed(grads)


def test_the_accumulated_value_is_not_divided_twice():
    def window(steps):
        def gradient(z, g, last):
            options = {"do_mirror": last, "mean_flag": True}
            return jax.grad(
                lambda x, z: g * bprop.mirror_mini_step(x, z, "data", **options), (0, 1)
            )(1.0, z)

        return gradient(gradient(0.0, steps[0], False)[0], steps[1], True)

    assert agreed(run(window, np.float32([[1, 5], [3, 7]]))) == (8, 0)


@pytest.mark.parametrize("micro_step", [mini_step, counted_step])
def test_early_steps_do_not_communicate(micro_step):
    params, x = {"w": jnp.ones((3, 2))}, jnp.ones((4, 3))

    def found(function, *args):
        return traced_collectives(jax.make_jaxpr(function, axis_env=[("data", 2)])(*args))

    assert found(lambda p: micro_step(p, p, 1, x), params) == []
    assert found(lambda p, step: micro_step(p, p, step, x), params, 1) == [("psum", 6, (1,))]


@pytest.mark.parametrize("mode", ["checked", pytest.param("vmap", marks=pytest.mark.slow)])
def test_the_rules_take_rows(mode):
    indices = np.random.default_rng(0).integers(0, 6, (3, 2, 2))
    values = normal(0, 3, 2, 2, 4)

    def rules(indices, values):
        first, second = (gr.RowTensor(i, v, (6, 4)) for i, v in zip(indices, values, strict=True))
        mean = {"axis_name": "data", "mean_flag": True}
        z = bprop.mirror_mini_step_rule(first, None, do_mirror=False, **mean)
        counted = {"grad_accumulation_step": 2, **mean}
        total = bprop.mirror_counted_step_rule(first, 1, None, **counted)
        return (
            bprop.mirror_rule({"table": first + second}, **mean)["table"].to_dense(),
            bprop.mirror_mini_step_rule(second, z, do_mirror=True, **mean).to_dense(),
            bprop.mirror_mini_step_rule(second, z.to_dense(), do_mirror=True, **mean),
            (total + bprop.mirror_counted_step_rule(second, 2, total, **counted)).to_dense(),
        )

    table = np.zeros((6, 4))
    np.add.at(table, indices, values / 3)
    assert_close(run(rules, indices, values, mode=mode), (np.stack([table] * 3),) * 4)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda w, x: bprop.mirror_mini_step(w, x, "data", do_mirror=False), "gr.per_replica"),
        (
            lambda w, x: bprop.mirror_counted_step(w, 1, x, "data", grad_accumulation_step=2),
            "gr.per_replica",
        ),
        (lambda w, x: bprop.mirror_rule(w, "data"), "already equal"),
        (
            lambda w, x: bprop.mirror_counted_step(x, 3, x, "data", grad_accumulation_step=2),
            "Count from 1",
        ),
        (
            lambda w, x: bprop.mirror_mini_step_rule(
                gr.RowTensor([0], x, (2,)), None, "data", do_mirror=w[0] > 0
            ),
            "must be a Python value",
        ),
        (lambda w, x: bprop.mirror_mini_step_rule(x, x[0], "data", do_mirror=True), "has shape"),
        (lambda w, x: bprop.mirror_mini_step_rule([x], x, "data", do_mirror=True), "structure"),
    ],
)
def test_bad_use(call, message):
    mapped = jax.shard_map(call, mesh=mesh_of(2), in_specs=(P(), P("data")), out_specs=P("data"))
    with pytest.raises(ValueError, match=message):
        jax.jit(mapped)(jnp.ones(1), jnp.ones(2))
