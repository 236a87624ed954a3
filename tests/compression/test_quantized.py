"""The row-and-column codec, on gradients as uneven as real ones."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from replicas import agreed, assert_close, assert_same_bits, normal, run_steps

import gradreduce as gr
from gradreduce.compression import Int8, OneBit, Quantized, TwoBit

Reducer = gr.DistributedGradReducer
slow = pytest.mark.slow


def first_step(compression, grads, **options):
    steps = jax.tree.map(lambda x: x[:, None], grads)
    reduced = run_steps(Reducer(compression=compression, **options), steps)[0]
    return jax.tree.map(lambda x: x[0], agreed(reduced))


def relative_errors(got, exact, axis=-1):
    return np.linalg.norm(got - exact, axis=axis) / np.linalg.norm(exact, axis=axis)


@pytest.mark.parametrize(
    ("name", "count", "most"),
    [
        ("int4", 4, 0.25),
        pytest.param("int8", 2, 0.02, marks=slow),
        pytest.param("int8", 8, 0.02, marks=slow),
        pytest.param("int2", 2, 0.7, marks=slow),
        pytest.param("int2", 8, 0.7, marks=slow),
    ],
)
def test_small_rows_and_columns_keep_their_accuracy_and_zeros_stay_zero(name, count, most):
    rows, columns = (1 / np.arange(1, n + 1, dtype=np.float32) for n in (512, 256))
    rows[7] = columns[9] = 0
    sizes = [rows[:, None] + 0 * columns, 0 * rows[:, None] + columns, rows[:, None] * columns]
    grads = np.stack([normal(i, count, 512, 256) * x for i, x in enumerate(sizes)], axis=1)
    # As one stack of layers, each of which needs scales of its own.
    for got, exact in zip(first_step(name, grads), grads.mean(0), strict=True):
        assert not got[exact == 0].any()
        got, exact = (np.delete(np.delete(x, 7, 0), 9, 1) for x in (got, exact))
        assert np.median(relative_errors(got, exact)) < most
        assert np.median(relative_errors(got, exact, axis=0)) < most


@pytest.mark.parametrize(
    ("bits", "most"), [(1, 0.9), *(pytest.param(*x, marks=slow) for x in [(2, 0.55), (4, 0.2)])]
)
def test_an_outlier_arrives_whole_and_spares_its_neighbours(bits, most):
    grads = normal(0, 4, 256, 256)
    grads[1, 5, 9] = -4e6
    got, exact = first_step(Quantized(bits), grads).copy(), grads.mean(0)
    assert got[5, 9] == pytest.approx(-1e6, rel=1e-4)
    got[5, 9] = exact[5, 9]
    assert relative_errors(got[5], exact[5]) <= 1  # The rest of its row waits in the residual.
    assert relative_errors(got[:, 9], exact[:, 9]) < 3 * most
    assert relative_errors(got.ravel(), exact.ravel()) < most


@slow
@pytest.mark.parametrize("name", ["int2", "1bit"])
def test_the_residual_stays_bounded_while_units_die(name):
    """A dead unit leaves a residual with heavy tails, which must not swell its neighbours."""
    grads = normal(0, 2, 60, 64, 256)
    dying = np.arange(256) % 4 != 0
    grads[:, 1:, :, dying] = 0
    grads[:, 0, :, dying] *= np.exp(4 * normal(1, dying.sum(), 2, 64) - 16)
    _, states, _ = run_steps(Reducer(compression=name), grads)
    left = states.compressor[""]["residual"]
    assert np.square(left).sum((2, 3)).max() < 4 * np.square(grads[0, 1]).sum()


@slow
def test_int8_keeps_columns_that_are_seldom_used_or_dwarfed():
    grads = normal(0, 2, 2, 512, 256)
    grads[:, 0] *= np.random.default_rng(0).random((2, 512, 256)) < 1 / np.arange(1, 257)
    grads[:, 1, :, 3] *= 1e6
    (sparse, dwarfed), exact = first_step("int8", grads), grads.mean(0)
    assert np.median(relative_errors(sparse, exact[0])) < 0.04
    assert np.median(relative_errors(dwarfed, exact[1], axis=0)) < 0.05


@slow
def test_an_exact_leaf_keeps_its_derivative_beside_a_compressed_one():
    reducer = Reducer(compression=lambda _, leaf: "int8" if leaf.ndim else "none")

    def reduce(x):
        grads = {"a": x, "m": jnp.ones((512, 256)), "z": x}
        reduced, _ = reducer.update(grads, reducer.init(grads))
        return reduced["a"] + reduced["z"]

    slopes = jax.vmap(lambda x: jax.jvp(reduce, (x,), (x,))[1], axis_name="data")
    assert jax.jit(slopes)(jnp.ones(2)).tolist() == [2, 2]


@slow
@pytest.mark.parametrize("bits", [3, 6])
def test_kernels_vectors_and_odd_sizes_with_any_number_of_bits(bits):
    shapes = [(3, 3, 16, 32), (32, 16, 3, 3), (1001,), (33,), (1, 1, 17, 19), (300, 1), (2, 99)]
    grads = [normal(i, 4, *shape) for i, shape in enumerate(shapes)]
    for got, given in zip(first_step(Quantized(bits), grads), grads, strict=True):
        assert relative_errors(got.ravel(), given.mean(0).ravel()) < 3 / 2**bits


@pytest.mark.parametrize("compression", ["int4", pytest.param(TwoBit("auto"), marks=slow)], ids=str)
@pytest.mark.slow
def test_joined_leaves_share_neither_scales_nor_faults(compression):
    grads = [scale * normal(i, 2, 2, 300) for i, scale in enumerate((1e-6, 1, 1e6))]
    grads[1][0, 1, 5] = np.nan
    joined, alone = (
        run_steps(Reducer(compression=compression, **options), grads)[:2]
        for options in ({}, {"bucket_bytes": 0})
    )
    assert [np.isfinite(x[0, 1]).all() for x in joined[0]] == [True, False, True]
    for scale, key, *both in zip(
        (1e-6, 1, 1e6), joined[1].compressor, joined[0], alone[0], strict=True
    ):
        both = [(x, y[1].compressor[key]) for x, y in zip(both, (joined, alone), strict=True)]
        assert_close(*both, atol=1e-5 * scale)


@slow
@pytest.mark.parametrize("compression", [TwoBit("auto"), "1bit", "int8"], ids=str)
def test_huge_values_in_a_large_leaf(compression):
    got = first_step(compression, np.full((2, 1024, 1024), 1e33, np.float32))
    assert_close(got, np.full((1024, 1024), 1e33), rtol=0.11 if compression == "1bit" else 1e-3)


@pytest.mark.parametrize("compression", ["topk", "int4", "2bit", "fp16", "powersgd"])
def test_a_leaf_beyond_int32_needs_no_wider_index(compression):
    like = jax.ShapeDtypeStruct((256000, 12288), jnp.float32)
    assert Reducer(compression=compression).traffic(like, 2).saving > 1.99


@pytest.mark.parametrize("replicas", [2, 8, 64])
@pytest.mark.parametrize(("name", "saving"), [("int4", 7), ("int2", 13), ("1bit", 17)])
def test_savings(name, saving, replicas):
    like = jax.ShapeDtypeStruct((1024, 1024), jnp.float32)
    assert Reducer(compression=name).traffic(like, replicas).saving >= saving


def test_the_named_cases():
    assert (dataclasses.replace(Int8()).bits, OneBit().bits) == (8, 1)
    assert dataclasses.replace(Quantized(2), bits=8) == Quantized(8)
    named = Reducer(compression={"type": "int2", "return_bits": "4"}).compression
    assert named == Quantized(2, return_bits=4)
    assert repr([named, Int8()]) == "[Quantized(2, return_bits=4), Int8()]"
    state = Reducer(compression="int4").init(jnp.ones((5, 7)))
    assert_same_bits(state.compressor, {"": {"residual": np.zeros((5, 7), np.float32)}})


def test_without_error_feedback_there_is_no_state():
    reducer, grads = Reducer(compression=Quantized(8, error_feedback=False)), normal(0, 2, 64)
    assert reducer.init(grads[0]).compressor == {}
    assert_close(jax.jit(jax.vmap(reducer, axis_name="data"))(grads)[0], grads.mean(0), atol=0.02)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"bits": 0}, "bits must be an integer"),
        ({"bits": 16}, "at most 8.*bf16"),
        ({"return_bits": 2.5}, "return_bits must be"),
        ({"error_feedback": "no"}, "True or False"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Quantized(**options)
