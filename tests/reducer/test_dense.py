import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P
from replicas import (
    MODES,
    agreed,
    assert_close,
    cases,
    normal,
    run,
    several_devices,
    traced_collectives,
)

import gradreduce as gr

Reducer = gr.DistributedGradReducer

DTYPES = [np.float32, np.float16, jnp.bfloat16, np.complex64, np.int8, np.int32, np.uint32]
LEAVES = st.builds(
    jax.ShapeDtypeStruct, st.lists(st.integers(0, 5), max_size=3), st.sampled_from(DTYPES)
)
TREES = st.recursive(
    LEAVES | st.none(),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(st.sampled_from("abc"), inner),
    max_leaves=8,
)


def numpy_model(stacked, is_reduced, divisor):
    if not is_reduced:
        return stacked
    if np.issubdtype(stacked.dtype, np.integer):
        total = np.trunc(stacked.astype(np.int64).sum(0) / divisor)
    else:
        total = stacked.astype(complex if np.iscomplexobj(stacked) else float).sum(0) / divisor
    return np.broadcast_to(np.asarray(total).astype(stacked.dtype), stacked.shape)


@several_devices
@settings(max_examples=40)
@given(
    tree=TREES,
    count=st.sampled_from([1, 2, 3, 8]),
    mode=st.sampled_from(MODES),
    mean=st.booleans(),
    degree=st.none() | st.integers(1, 5),
    bucket_bytes=st.sampled_from([0, 16, 100, 2**20]),
    seed=st.integers(0, 100),
)
def test_any_tree_matches_numpy(tree, count, mode, mean, degree, bucket_bytes, seed):
    rng = np.random.default_rng(seed)

    def draw(like):
        values = rng.uniform(0 if like.dtype == np.uint32 else -15, 15, (count, *like.shape))
        return (values * (1 + 1j) if like.dtype == np.complex64 else values).astype(like.dtype)

    grads = jax.tree.map(draw, [tree, jax.ShapeDtypeStruct((), np.float32)])
    mask = jax.tree.map(lambda _: bool(rng.random() < 0.8), grads)
    reducer = Reducer(mean=mean, degree=degree, bucket_bytes=bucket_bytes, allreduce_filter=mask)
    divisor = (degree or count) if mean else 1

    def check(got, stacked, is_reduced):
        assert got.dtype == stacked.dtype
        rtol = float(jnp.finfo(got.dtype).eps) if jnp.issubdtype(got.dtype, jnp.inexact) else 0
        assert_close(got, numpy_model(stacked, is_reduced, divisor), rtol, atol=2e-5)
        if is_reduced:
            agreed(got)

    jax.tree.map(check, run(reducer, grads, mode=mode), grads, mask)


@pytest.mark.parametrize("compression", ["none", "bf16"])
def test_bfloat16_is_summed_in_float32(compression):
    grads = jnp.array([256, 1, 1, 2], jnp.bfloat16)
    assert agreed(run(Reducer(mean=False, compression=compression), grads, mode="pmap")) == 260


def test_integer_means_are_exact_where_sums_overflow():
    grads = {
        "big": np.array([[2**31 - 1, -(2**31)], [2**31 - 2, -(2**31) + 1]], np.int32),
        "small": np.array([[100, -3], [101, 0]], np.int8),
    }
    reduced = agreed(run(Reducer(compression="fp16"), grads))
    assert reduced["big"].tolist() == [2**31 - 2, -(2**31) + 1]
    assert reduced["small"].tolist() == [100, -1]


@pytest.mark.parametrize("compression", ["none", "fp16"])
def test_float64_keeps_its_precision(compression):
    grads = np.array([1 + 2e-13, 1 + 4e-13])
    with jax.enable_x64():
        reduced = run(lambda g: Reducer(compression=compression)(g, weight=0.1), grads)
    assert agreed(reduced) == pytest.approx(1 + 3e-13, abs=1e-15)


def test_float0_and_none_pass_through():
    def reduce(x):
        params = {"w": x, "n": jnp.int32(1), "gap": None}
        grads = Reducer()(jax.grad(lambda p: p["w"] ** 2, allow_int=True)(params))
        assert grads["n"].dtype == jax.dtypes.float0
        assert grads["gap"] is None
        return grads["w"]

    assert agreed(run(reduce, np.float32([1, 3]))) == 4


@pytest.mark.parametrize(
    "options",
    [
        {"allreduce_filter": {"a": True, "b": False}},
        {"allreduce_filter": {"a": True, "b": (False, False)}},
        {"allreduce_filter": lambda path, leaf: path[0].key == "a"},
        {"allreduce_filter": lambda path, leaf: "b" not in path},
        {"ps_parameters": {"a": False, "b": True}},
        {"ps_parameters": lambda path, leaf: "b" in jax.tree_util.keystr(path)},
    ],
)
def test_masks_keep_leaves_local(options):
    x = np.float32([1, 3])
    reduced = run(Reducer(**options), {"a": x, "b": [x, 2 * x]})
    assert_close(reduced, {"a": np.float32([2, 2]), "b": [x, 2 * x]})


@pytest.mark.parametrize("mode", MODES)
def test_weights_give_the_full_batch_gradient(mode):
    def reduce(grads, weights):
        return jnp.stack([Reducer()(g, weight=w) for g, w in zip(grads, weights, strict=True)])

    grads = np.float32([[4, np.nan, np.nan], [0, 5, 1]])
    weights = np.int32([[1, 0, 0], [3, 2, 0]])
    assert agreed(run(reduce, grads, weights, mode=mode)).tolist() == [1, 5, 0]


@several_devices
@pytest.mark.parametrize(
    ("mode", "names", "axes"),
    cases(
        ("checked", "a", (0,)),
        ("unchecked", "b", (1,)),
        ("vmap", "b", (1,)),
        ("unchecked", ("a", "b"), (0, 1)),
        ("vmap", ("a", "b"), (0, 1)),
        ("checked", ("b", "a"), (0, 1)),
        quick=[("checked", ("b", "a"), (0, 1))],
    ),
)
def test_one_or_two_axes_of_a_mesh(mode, names, axes):
    grads = normal(0, 2, 4, 70)

    def reduce(g):
        two_bit = Reducer(names, compression="2bit")
        rows = gr.RowTensor(jnp.array([1]), g[None], (2, 70))
        return (
            Reducer(names)(g),
            Reducer(names, compression="fp16")(g),
            Reducer(names)(rows).to_dense()[1],
            two_bit.update(g, two_bit.init(g))[0],
        )

    if mode == "vmap":
        mapped = jax.vmap(jax.vmap(reduce, axis_name="b"), axis_name="a")
    else:
        mapped = jax.shard_map(
            lambda g: jax.tree.map(lambda x: x[None, None], reduce(g[0, 0])),
            mesh=Mesh(np.array(jax.devices()).reshape(2, 4), ("a", "b")),
            in_specs=P("a", "b"),
            out_specs=P("a", "b"),
            check_vma=mode == "checked",
        )
    plain, half, sparse, quantized = jax.jit(mapped)(grads)

    def mean(x):
        return np.broadcast_to(x.mean(axes, keepdims=True), x.shape)

    assert_close((plain, sparse), (mean(grads),) * 2)
    assert_close(half, mean(grads), atol=2e-3)
    assert_close(quantized, mean(0.5 * np.sign(grads) * (np.abs(grads) >= 0.5)))


@several_devices
def test_fusion_keeps_each_leafs_varying_type():
    def reduce(both, one):
        return Reducer("a")([both, one])

    mesh = Mesh(np.array(jax.devices()).reshape(2, 4), ("a", "b"))
    specs = {"in_specs": (P("a", "b"), P("a")), "out_specs": [P(None, "b"), P()]}
    both, one = normal(0, 2, 4), normal(1, 2)
    reduced = jax.jit(jax.shard_map(reduce, mesh=mesh, **specs))(both, one)
    assert_close(reduced, [both.mean(0, keepdims=True), one.mean(keepdims=True)])


@pytest.mark.parametrize(
    ("bucket_bytes", "sizes"), [(0, [10] * 6 + [1000]), (120, [30, 30, 1000]), (2**20, [1060])]
)
def test_small_leaves_are_fused_and_large_ones_go_alone(bucket_bytes, sizes):
    grads = [jnp.ones(10)] * 3 + [jnp.ones(1000)] + [jnp.ones(10)] * 3
    jaxpr = jax.make_jaxpr(Reducer(bucket_bytes=bucket_bytes), axis_env=[("data", 2)])(grads)
    assert sorted(size for _, size, _ in traced_collectives(jaxpr)) == sizes


def test_reducers_are_frozen_and_hashable():
    mask = {"a": True}
    reducer = Reducer(allreduce_filter=mask, compression="2bit")
    mask["a"] = False
    twin = Reducer(allreduce_filter={"a": True}, compression={"type": "2bit", "threshold": "0.5"})
    assert len({reducer, twin, Reducer()}) == 2
    assert repr(reducer) == (
        "DistributedGradReducer('data', allreduce_filter={'a': True}, "
        "compression=TwoBit(threshold=0.5))"
    )
    with pytest.raises(AttributeError):
        reducer.mean = False
