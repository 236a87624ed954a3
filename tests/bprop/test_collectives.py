"""Each collective's derivatives against the same computation written for one device."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from replicas import MODES, agreed, assert_close, assert_same_bits, normal, run

import gradreduce as gr
from gradreduce import bprop


def to_all(whole, x):
    return jnp.broadcast_to(whole, (len(x), *whole.shape))


def reducing(op, **options):
    return (
        lambda x: bprop.all_reduce(x, "data", op=op, **options),
        lambda x: to_all(getattr(jnp, op)(x, axis=0), x),
    )


def gathering(**options):
    return (
        lambda x: bprop.all_gather(x, "data", **options),
        lambda x: to_all(jnp.concatenate(x), x),
    )


# By name: the operator on one replica, and the same on the stack of all replicas' values.
OPERATORS = {
    **{op: reducing(op) for op in ("sum", "max", "min", "prod")},
    **{f"mean {op}": reducing(op, mean_flag=True) for op in ("sum", "max", "prod")},
    "gather": gathering(),
    "mean gather": gathering(mean_flag=True),
    "scatter": (
        lambda x: bprop.reduce_scatter(x, "data"),
        lambda x: jnp.stack(jnp.split(x.sum(0), len(x))),
    ),
    "broadcast": (
        lambda x: bprop.broadcast(x, "data", root_rank=jax.lax.axis_size("data") - 1),
        lambda x: to_all(x[-1], x),
    ),
    "all_to_all": (
        lambda x: bprop.all_to_all(x, "data", split_axis=0, concat_axis=-1),
        lambda x: jnp.stack([jnp.concatenate(part, -1) for part in jnp.split(x, len(x), 1)]),
    ),
    "mean virtual_div": (lambda x: bprop.virtual_div(x, jax.lax.axis_size("data")), lambda x: x),
}


def derivatives(operator, x, weight):
    def loss(x):
        return jnp.sum(jnp.sin(operator(x)) * weight)

    return operator(x), jax.grad(loss)(x), jax.grad(lambda x: jnp.sum(jax.grad(loss)(x) ** 2))(x)


@functools.cache
def inputs(count):
    x = np.clip(normal(count, count, count, 3), -1.5, 1.5)
    x[0, 0, 0], x[:2, 0, 1] = 0, 0  # one zero factor, and two
    x[-2:, 0, 2] = 2  # a tie for the maximum
    return x, 1 + np.arange(count, dtype=np.float32)


@functools.cache
def on_one_device(count):
    x, weights = inputs(count)
    return jax.jit(
        lambda x: {
            name: derivatives(stacked, x, weights[:, None, None])
            for name, (_, stacked) in OPERATORS.items()
        }
    )(x)


@pytest.mark.parametrize(
    ("count", "mode"),
    [
        (3, "checked"),
        pytest.param(3, "vmap", marks=pytest.mark.slow),
        pytest.param(1, "pmap", marks=pytest.mark.slow),
        pytest.param(8, "unchecked", marks=pytest.mark.slow),
    ],
)
def test_values_and_two_derivatives_equal_one_device(count, mode):
    def every_operator(x, weight):
        return {name: derivatives(own, x, weight) for name, (own, _) in OPERATORS.items()}

    results = run(every_operator, *inputs(count), mode=mode)
    for name, (value, first, second) in on_one_device(count).items():
        scale = 1 / count if name.startswith("mean") else 1
        expected = value, first * scale, second * scale**3
        for got, want in zip(results[name], expected, strict=True):
            tolerance = 1e-4 * np.abs(want).max()
            np.testing.assert_allclose(got, want, atol=tolerance, err_msg=name)


@pytest.mark.parametrize("mode", MODES)
def test_a_loss_made_only_of_the_result_counts_on_every_replica(mode):
    gradient = jax.grad(lambda x: bprop.all_reduce(x, "data", op="max", mean_flag=True))
    assert run(gradient, np.float32([1, 3, 3, 2]), mode=mode).tolist() == [0, 0.5, 0.5, 0]


@pytest.mark.parametrize("op", ["max", "min"])
def test_a_nan_propagates(op):
    both = jax.value_and_grad(lambda x: bprop.all_reduce(x, "data", op=op))
    assert np.isnan(run(both, np.float32([1, np.nan, 2]), mode="pmap")).all()


def test_pytrees_keep_their_dtypes():
    tree = {"half": jnp.array([256, 1, 1, 2], jnp.bfloat16), "count": np.int32([1, 2, 3, 4])}

    def collectives(tree):
        grads = jax.grad(lambda t: bprop.all_reduce(t, "data")["half"], allow_int=True)(tree)
        largest = bprop.all_reduce(tree, "data", op="max")
        return (
            bprop.all_reduce(tree, "data"),
            largest,
            bprop.all_gather(tree, "data"),
            grads["half"],
        )

    total, largest, gathered, grad = agreed(run(collectives, tree, mode="checked"))
    assert_same_bits(total, {"half": jnp.bfloat16(260), "count": np.int32(10)})
    assert_same_bits(largest, {"half": jnp.bfloat16(256), "count": np.int32(4)})
    assert_same_bits((gathered, grad), (tree, jnp.bfloat16(4)))


def test_integers_wrap_around_in_their_own_dtype_as_documented():
    def totals(x):
        sums = bprop.all_reduce(x, "data"), bprop.all_reduce(x, "data", op="prod")
        return *sums, bprop.all_gather(bprop.reduce_scatter(x, "data"), "data")

    x = [np.int8([[100, 1], [100, 2]]), np.uint32([[2**31, 1], [2**31, 2]]), np.tri(2, dtype=bool)]
    added, multiplied = [a + b for a, b in x], [a * b for a, b in x]
    assert added[0].tolist() == [-56, 3]
    assert_same_bits(agreed(run(totals, x)), (added, multiplied, added))


def test_broadcast_is_exact_whatever_the_others_hold():
    x = np.float32([[np.nan, np.inf], [-0.0, 1e-42]])
    assert_same_bits(agreed(run(lambda x: bprop.broadcast(x, "data", root_rank=1), x)), x[1])


def test_two_axes_act_as_one():
    x = normal(0, 2, 3, 6)

    def collectives(x):
        both = ("a", "b")
        swapped = bprop.all_to_all(x, both, split_axis=0, concat_axis=0)
        return bprop.all_gather(x, both), bprop.reduce_scatter(x, both), swapped

    gathered, scattered, swapped = jax.vmap(jax.vmap(collectives, axis_name="b"), axis_name="a")(x)
    assert_close(gathered[1, 2], x.ravel())
    assert_close(scattered.ravel(), x.sum((0, 1)))
    assert_close(swapped.reshape(6, 6), x.reshape(6, 6).T)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: bprop.all_reduce(x, "data", op="mean"), "op must be"),
        (lambda x: bprop.all_reduce(x, "model"), "No mapped axis is named 'model'"),
        (lambda x: bprop.reduce_scatter(x, "data"), "multiple of 2"),
        (lambda x: bprop.all_to_all(x, "data", split_axis=1, concat_axis=0), "its axis 1"),
        (lambda x: bprop.all_to_all(x[:2], "data", split_axis=0, concat_axis=1), "concat_axis"),
        (lambda x: bprop.broadcast(x, "data", root_rank=2), "root_rank must be below"),
        (lambda x: bprop.virtual_div(x, 0), "divisor"),
        (lambda x: bprop.mirror(x, "data", dev_num=0), "dev_num"),
        (lambda x: bprop.mirror(gr.RowTensor([0, 1, 2], x, (3,)), "data"), "mirror_rule"),
        (lambda x: bprop.all_reduce(gr.RowTensor([0, 1, 2], x, (3,)), "data"), "mirror_rule"),
    ],
)
def test_bad_use(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        run(call, normal(0, 2, 3))
