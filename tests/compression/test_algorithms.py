"""Each compressor against a NumPy statement of what it does."""

import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from replicas import agreed, assert_close, cases, collectives, normal, run, run_steps
from user_compressors import ScaledInt8

import gradreduce as gr
from gradreduce.compression import PowerSGD, TopK, TwoBit

Reducer = gr.DistributedGradReducer


def first_step(compression, grads, **options):
    reducer = Reducer(compression=compression, **options)
    return agreed(run_steps(reducer, grads[:, None])[0])[0]


@pytest.mark.parametrize(
    ("name", "wire"), [("none", jnp.float32), ("fp16", jnp.float16), ("bf16", jnp.bfloat16)]
)
def test_horovods_contract(name, wire):
    compressor = getattr(gr.Compression, name)
    payload, ctx = compressor.compress(jnp.array([1.5, -2.0]))
    restored = compressor.decompress(payload, ctx)
    assert (payload.dtype, restored.dtype, restored.tolist()) == (wire, jnp.float32, [1.5, -2])
    assert compressor.compress(jnp.array([70001]))[0].tolist() == [70001]


@pytest.mark.parametrize("count", cases(2, 4, quick=[2]))
def test_fp16_neither_overflows_nor_flushes(count):
    values = [30000, 1e-7, 65504, 1e30, -1e-30]
    grads = [np.full((count, 3), value, np.float32) for value in values]
    grads.append(gr.RowTensor(np.zeros((count, 1), int), np.full((count, 1), 1e-9), (2,)))
    *dense, rows = agreed(run(Reducer(compression="fp16"), grads, mode="pmap"))
    assert_close([x[0] for x in dense], values, rtol=2e-3, atol=0)
    assert_close(rows.to_dense()[0], 1e-9, rtol=2e-3, atol=0)


@pytest.mark.parametrize(
    ("count", "neg", "pos"),
    cases(
        *((count, -0.5, 0.5) for count in (2, 3, 8, 130)),
        *((count, -0.25, 0.75) for count in (2, 5, 20)),
        quick=[(5, -0.25, 0.75)],
    ),
)
@pytest.mark.slow
def test_two_bit_sums_exactly_on_every_route(count, neg, pos):
    sizes = [3, 37, 16 * count * 3 + 5]
    grads = [normal(size, count, 3, size) for size in sizes]
    grads[0][..., 0], grads[0][..., 1] = 9, -9  # every replica sends the same code
    both = TwoBit(pos) if neg == -pos else TwoBit(neg_threshold=neg, pos_threshold=pos)
    reduced = agreed(run_steps(Reducer(compression=both, mean=False), grads)[0])
    for leaf, got in zip(grads, reduced, strict=True):
        residual = np.zeros_like(leaf[:, 0])
        for step in range(3):
            residual += leaf[:, step]
            sent = np.float32(pos * (residual >= pos) + neg * (residual <= neg))
            residual -= sent
            np.testing.assert_array_equal(got[step], sent.sum(0))


def test_two_bit_marks_what_is_not_finite():
    compressor = TwoBit()
    packed, residual = compressor.quantize(jnp.array([np.inf, np.nan, 1]), jnp.full(3, 0.25))
    np.testing.assert_array_equal(compressor.dequantize(packed, (3,)), [np.nan, np.nan, 0.5])
    assert residual.tolist() == [0.25, 0.25, 0.75]


def test_two_bit_updates_a_donated_residual_in_place():
    x = jnp.zeros(2**16)
    compiled = jax.jit(TwoBit().quantize, donate_argnums=1).lower(x, x).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < x.nbytes / 8


def test_the_automatic_threshold_is_shared_and_follows_the_scale():
    grads = normal(0, 2, 500) * np.float32([[1], [2]])
    level = np.mean(grads**2) / np.mean(np.abs(grads))
    expected = (level * np.sign(grads) * (np.abs(grads) >= level)).mean(0)
    for scale in (1e-6, 1e3):
        assert_close(first_step(TwoBit("auto"), grads * scale) / scale, expected)


def test_one_bit_sends_signs_and_root_mean_squares():
    grads = normal(0, 2, 100)
    expected = np.sign(grads) * np.sqrt((grads**2).mean(1, keepdims=True))
    assert_close(first_step("1bit", grads), expected.mean(0), atol=2**-8)


@pytest.mark.parametrize("count", cases(2, 4, quick=[2]))
def test_int8_scales_each_block_by_itself(count):
    magnitudes = np.float32([1e-6, 1, 1e6, 1e-3])
    grads = np.float32(np.random.default_rng(0).uniform(-1, 1, (count, 1024, 4)))
    reduced = first_step("int8", grads * magnitudes) / magnitudes
    assert 1e-4 < np.abs(reduced - grads.mean(0)).max() <= 1 / 127


def test_top_k_is_exact_on_small_leaves():
    grads = normal(0, 2, 1000)
    cutoff = np.sort(np.abs(grads))[:, -10:-9]
    assert_close(first_step("topk", grads), (grads * (np.abs(grads) >= cutoff)).mean(0))


@pytest.mark.parametrize("pattern", cases("random", "one row", "one column", quick=["one column"]))
def test_top_k_finds_most_of_a_large_leafs_top_values(pattern):
    grads = normal(0, 1, 200, 200)
    if pattern != "random":
        grads[(0, 7) if pattern == "one row" else (0, slice(None), 7)] += 20
    reduced = first_step(TopK(0.005), grads).ravel()
    chosen = np.flatnonzero(reduced)
    assert len(chosen) == 200
    np.testing.assert_array_equal(reduced[chosen], grads.ravel()[chosen])
    assert np.isin(np.argsort(-np.abs(grads.ravel()))[:200], chosen).mean() >= 0.8


def test_top_k_sums_densely_where_gathering_would_cost_more():
    grads = normal(0, 8, 40)
    cutoff = np.sort(np.abs(grads))[:, -20:-19]
    assert_close(first_step(TopK(0.5), grads), (grads * (np.abs(grads) >= cutoff)).mean(0))


@pytest.mark.accelerator
def test_power_sgd_is_exact_at_low_rank_and_skips_small_leaves():
    low_rank = (normal(0, 27, 2) @ normal(1, 2, 32)).reshape(3, 3, 3, 32)
    leaves = [low_rank, normal(2, 500), normal(3, 5, 5)]
    grads = [np.stack([x, 3 * x])[:, None] for x in leaves]
    reduced, states, _ = run_steps(Reducer(compression="powersgd"), grads)
    assert_close(agreed(reduced), [2 * x[None] for x in leaves], atol=1e-4)
    assert list(states.compressor) == ["[0]"]


@pytest.mark.slow
def test_power_sgds_warm_start_survives_zeros_and_finds_the_main_direction():
    left, right = np.linalg.qr(normal(0, 30, 30))[0], np.linalg.qr(normal(1, 30, 30))[0]
    matrix = np.float32(left * np.r_[10, np.ones(29)] @ right.T)
    reducer = Reducer(compression=PowerSGD(rank=1))

    def steps(matrix):
        state = fresh = reducer.init(matrix)
        for grad in [0 * matrix] + [matrix] * 4:
            reduced, state = reducer.update(grad, state)
            state.compressor[""]["residual"] = fresh.compressor[""]["residual"]
        return reduced

    assert_close(run(steps, matrix[None])[0], 10 * np.outer(left[:, 0], right[:, 0]), atol=1e-3)


@pytest.mark.parametrize("mode", ["pmap", "checked"])
def test_a_users_scale_for_each_replica_is_honoured(mode):
    grads = np.float32([[127, -64], [0.127, 0.001], [12700, 100]])
    assert_close(agreed(run(Reducer(compression=ScaledInt8), grads, mode=mode)), grads.mean(0))


def test_a_summable_compressor_is_all_reduced():
    class FixedPoint(gr.Compressor):
        summable = True

        def compress(self, tensor):
            return jnp.round(tensor * 4).astype(jnp.int32), None

        def decompress(self, tensor, ctx):
            return tensor / 4

    reducer, grads = Reducer(compression=FixedPoint()), np.float32([[0.3, 1], [1.2, 2]])
    assert agreed(run(reducer, grads)).tolist() == [0.75, 1.5]
    assert {name for name, _, _ in collectives(reducer, grads)} == {"all-reduce"}


@pytest.mark.parametrize(
    ("compress", "decompress", "message"),
    [
        (lambda x: (x, types.SimpleNamespace(s=x.max())), lambda x, c: x * c.s, "Return it in ctx"),
        (lambda x: (x.ravel(), None), lambda x, _: x, "Keep the shape in ctx"),
        (lambda x: x, lambda x, _: x, r"must return \(payload, ctx\)"),
    ],
)
def test_faulty_compressors_are_refused(compress, decompress, message):
    methods = {"compress": staticmethod(compress), "decompress": staticmethod(decompress)}
    faulty = type("Faulty", (gr.Compressor,), methods)
    with pytest.raises((TypeError, ValueError), match=message):
        run(Reducer(compression=faulty), normal(0, 2, 2, 2))


def test_two_bit_loses_nothing_when_the_gradient_is_made_in_the_same_loop():
    a, b = np.float32(np.random.default_rng(0).random((2, 4096))) * np.float32([[3], [1]])
    compressor, residual = TwoBit(0.5), 0.5 - a * b  # so that every sum is at the threshold
    packed, left = jax.jit(lambda a, b, r: compressor.quantize(a * b, r))(a, b, residual)
    assert_close(compressor.dequantize(packed, 4096) + left, np.full(4096, 0.5))


@pytest.mark.slow
@pytest.mark.parametrize("size", [1e-25, 1e25])
def test_the_automatic_threshold_reaches_a_lone_value_of_any_size(size):
    grads = np.zeros((2, 500), np.float32)
    grads[:, 7] = size, 3 * size
    assert_close(first_step(TwoBit("auto"), grads)[7] / size, 2.5 / 2)
