"""What the reducer's program holds when it is lowered for an accelerator."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax._src.lib.mlir import ir
from replicas import mapped, run

import gradreduce as gr
from gradreduce.compression import TwoBit
from gradreduce.exchange import backward_order

Reducer = gr.DistributedGradReducer
COLLECTIVES = ("all_reduce", "all_gather", "all_to_all", "reduce_scatter")
# In the order of the forward pass, which is not that of their names.
LAYERS = ("b", "d", "a", "c")


def lowered(function, *args, platform="cuda"):
    program = mapped(function, "unchecked", 8)
    return program.trace(*args).lower(lowering_platforms=(platform,))


def like(*shape):
    return jax.ShapeDtypeStruct((8, *shape), jnp.float32)


def lowered_update(compression, grads, platform="cuda", **options):
    reducer = Reducer(compression=compression, **options)
    state = jax.eval_shape(jax.vmap(reducer.init), grads)
    return lowered(reducer.update, grads, state, platform=platform).as_text()


def count(operation, text):
    return len(re.findall(rf"stablehlo\.{operation}\b", text))


@pytest.mark.parametrize(
    ("compression", "platform"),
    [
        *((name, "cuda") for name in ("fp16", "int8", "int2", "1bit", TwoBit("auto"))),
        *((name, "tpu") for name in ("none", "bf16", "int4", "2bit", "powersgd")),
    ],
    ids=str,
)
def test_no_fence_loop_or_branch_reaches_an_accelerator(compression, platform, monkeypatch):
    monkeypatch.setattr(jax, "process_count", lambda: 2)  # which turns Gloo's detours on
    text = lowered_update(
        compression, [like(512, 512), like(512, 256), like(99), like(99)], platform
    )
    assert not re.findall(r"stablehlo\.(scatter|optimization_barrier|while|case|if)\b", text)
    assert not re.search(r"stablehlo\.slice \S+ \[7:8", text), "the senders are unrolled"


def test_the_cpu_does_get_its_fences():
    fence = "optimization_barrier" if jax.__version_info__ >= (0, 12) else "scatter"
    assert count(fence, lowered_update("int4", like(64, 64), "cpu"))


def test_top_k_and_the_public_kernel_have_no_loop_or_fence():
    assert not count("while", lowered_update("topk", like(512, 512)))
    text = lowered(TwoBit().quantize, like(2**20), like(2**20)).as_text()
    assert not count("scatter", text) and not count("popcnt", text) and count("slice", text) < 4


@pytest.mark.parametrize(("name", "dtype"), [("fp16", "f16"), ("bf16", "bf16")])
def test_sixteen_bits_use_an_accelerators_own_all_reduce(name, dtype):
    text = lowered_update(name, like(64, 64))
    assert f"(tensor<64x64x{dtype}>) -> tensor<64x64x{dtype}>" in text
    assert count("all_reduce", text) and not count("all_to_all", text)
    assert count("all_to_all", lowered_update(name, like(64, 64), "cpu"))


def test_each_platform_has_its_own_buckets_unless_they_are_given():
    grads = [like(512, 512)] * 4
    counts = [
        count("all_reduce", lowered_update("none", grads, platform, **options))
        for options in ({}, {"bucket_bytes": 262144})
        for platform in ("cpu", "cuda")
    ]
    assert counts == [4, 1, 4, 4]


@pytest.mark.slow
def test_small_leaves_are_encoded_as_one():
    few, many = (lowered_update("int4", [like(600 + i) for i in range(n)]) for n in (8, 32))
    assert count("floor", few) == count("floor", many)
    assert [count(x, few) for x in COLLECTIVES] == [count(x, many) for x in COLLECTIVES]


def loss(params, x):
    for name in LAYERS:
        x = jnp.tanh(x @ params[name])
    return x.sum()


def products_awaited(module):
    """For each collective in the program, how many matrix products come before it."""
    found, behind = [], {}

    def visit(operation):
        before = set().union(*(behind.get(x, ()) for x in operation.operands))
        if operation.name == "stablehlo.dot_general":
            before.add(operation)
        if operation.name.removeprefix("stablehlo.") in COLLECTIVES:
            found.append(len(before))
        behind.update(dict.fromkeys(operation.results, before))
        return ir.WalkResult.ADVANCE

    module.operation.walk(visit)
    return found


@pytest.mark.parametrize("compression", ["none", "bf16", "int4", "2bit"])
def test_no_group_waits_for_a_later_layers_gradient(compression, monkeypatch):
    monkeypatch.setattr(jax, "process_count", lambda: 2)
    reducer = Reducer(compression=compression, bucket_bytes=2 * 4 * 512**2)

    def step(params, x, state):
        return reducer.update(jax.grad(loss)(params, x), state)

    params = dict.fromkeys(LAYERS, like(512, 512))
    state = jax.eval_shape(jax.vmap(reducer.init), params)
    module = lowered(step, params, like(2, 512), state).compiler_ir()
    # Four products go forward. The last two layers' gradients need three more, and the first
    # two layers' five: three for the chain and one each.
    assert set(products_awaited(module)) == {7, 9}


@pytest.mark.parametrize("mode", ["pmap", "vmap"])
@pytest.mark.parametrize("transform", [lambda f: f, jax.jit], ids=["plain", "jit"])
def test_the_backward_order_is_read_from_the_program(transform, mode):
    def order(params, x):
        grads = jax.tree.map(lambda g: g / 2, transform(jax.grad(loss))(params, x))
        return np.int32(backward_order(jax.tree.leaves(grads)))

    square = np.ones((1, 2, 2), np.float32)
    positions = run(order, dict.fromkeys(LAYERS, square), square, mode=mode)[0]
    assert [sorted(LAYERS)[i] for i in positions] == list(reversed(LAYERS))
