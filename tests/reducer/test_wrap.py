import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P
from replicas import COUNTS, MODES, agreed, assert_close, mesh_of, normal, run, several_devices

import gradreduce as gr

reducer = gr.DistributedGradReducer()
X = np.float32([1, 2, 3, 4])


def loss(w, x):
    return jnp.sum(w * x)


def with_replicated_weight(function, check_vma=True):
    specs = {"in_specs": (P(), P("data")), "out_specs": P()}
    return jax.jit(jax.shard_map(function, mesh=mesh_of(4), check_vma=check_vma, **specs))(1.0, X)


@pytest.mark.parametrize("check_vma", [True, False])
@pytest.mark.parametrize(
    "gradient",
    [
        jax.grad(reducer.wrap(loss)),
        jax.grad(gr.DistributedGradReducer(compression="fp16").wrap(loss)),
        lambda w, x: reducer(jax.grad(loss)(gr.per_replica(w, "data"), x)),
    ],
)
def test_replicated_parameters_are_not_summed_twice(gradient, check_vma):
    assert with_replicated_weight(gradient, check_vma) == 2.5


@pytest.mark.parametrize("transform", [pytest.param(jax.pmap, marks=several_devices), jax.vmap])
def test_unmapped_parameters(transform):
    gradient = transform(jax.grad(reducer.wrap(loss)), axis_name="data", in_axes=(None, 0))
    assert gradient(1.0, X).tolist() == [2.5] * 4


@pytest.mark.parametrize(
    ("mode", "count"), [*zip(MODES, COUNTS[::-1], strict=True), ("checked", 1), ("vmap", 3)]
)
def test_wrap_gives_the_whole_batch_gradient_and_the_own_loss(mode, count):
    def model(params, x, *, offset):
        return jnp.mean(jnp.tanh(x @ params["w"] + offset) ** 2), x.sum()

    params = {"w": normal(0, 3, 2), "unused": normal(1, 2)}
    x = normal(2, count, 4, 3)
    copies = jax.tree.map(lambda p: np.stack([p] * count), params)
    wrapped = jax.value_and_grad(reducer.wrap(model), has_aux=True)
    (losses, aux), grads = run(lambda p, x: wrapped(p, x, offset=1), copies, x, mode=mode)
    whole, _ = jax.grad(model, has_aux=True)(params, x.reshape(-1, 3), offset=1)
    assert_close(agreed(grads), whole)
    assert_close(losses, np.mean(np.tanh(x @ params["w"] + 1) ** 2, axis=(1, 2)))
    assert_close(aux, x.sum((1, 2)))


def test_wrap_reduces_only_argument_zero_and_honours_the_filter():
    local_b = gr.DistributedGradReducer(allreduce_filter={"a": True, "b": False, "n": True})

    @local_b.wrap
    def model(params, x):
        return (params["a"] + params["b"]) * x * params["n"]

    gradient = jax.grad(lambda a, b, x: model({"a": a, "b": b, "n": 1}, x), argnums=(0, 1, 2))
    a, b, x = run(gradient, X, X, X, mode="checked")
    assert_close((a, b, x), (np.full(4, 2.5), X, 2 * X))


@pytest.mark.parametrize(
    ("gradient", "message"),
    [
        (lambda w, x: reducer(jax.grad(loss)(w, x)), "grads is already.*gr.per_replica"),
        (
            jax.grad(reducer.wrap(lambda w, x: jax.lax.pmean(loss(w, x), "data"))),
            "already averaged",
        ),
        (jax.grad(gr.DistributedGradReducer(allreduce_filter=False).wrap(loss)), "gr.per_replica"),
        (jax.grad(gr.DistributedGradReducer(ps_parameters=True).wrap(loss)), "gr.per_replica"),
    ],
)
def test_checked_shard_map_refusals(gradient, message):
    with pytest.raises(ValueError, match=message):
        with_replicated_weight(gradient)


def test_second_derivatives_are_refused_rather_than_wrong():
    cubic = reducer.wrap(lambda w, x: w**3 * x)
    with pytest.raises(NotImplementedError, match="differentiated again"):
        run(jax.grad(jax.grad(cubic)), X, X)
    with pytest.raises(NotImplementedError, match="cannot be differentiated"):
        run(jax.grad(gr.DistributedGradReducer(compression="fp16")), X)
