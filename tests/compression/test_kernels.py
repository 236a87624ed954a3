"""The Pallas kernels against the XLA ones and NumPy.

They run on the default device: interpreted on a CPU, for real under `JAX_PLATFORMS=cuda,cpu` or
`tpu,cpu`.
"""

import re
import subprocess
import sys
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax._src.pallas.mosaic_gpu.interpret.params import InterpretGPUParams
from jax.experimental import topologies
from jax.experimental.pallas import tpu as pltpu
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from replicas import assert_same_bits, mapped, normal, run_steps

import gradreduce as gr
from gradreduce.compression import TwoBit
from gradreduce.compression.kernels import _gpu, _tpu, two_bit_pallas, two_bit_xla

NEG, POS = -0.3, 0.7  # their multiples round, so a different order of operations shows
ROW = 16 * 128  # the elements that one row of lanes holds
RAGGED = 261 * ROW + 77  # two whole TPU blocks and part of a third
CUSTOM_CALLS = {"tpu": "tpu_custom_call", "cuda": "mosaic_gpu"}
INTERPRETERS = {"gpu": (_gpu, InterpretGPUParams), "tpu": (_tpu, pltpu.InterpretParams)}


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def inputs(shape):
    """A gradient and a residual with awkward sums scattered among ordinary ones."""
    grad, residual = normal(0, *shape), normal(1, *shape)
    inside = np.nextafter(np.float32([NEG, POS]), np.float32(0))
    awkward = [(x, 0) for x in (NEG, POS, *inside)] + [(-0.0, -0.0), (3e38, 3e38), (3e38, -3e38)]
    awkward += [(np.nan, 1), (np.inf, 1), (-np.inf, 1), (1, np.nan), (np.inf, -np.inf)]
    places = np.random.default_rng(2).permutation(grad.size)[: min(grad.size // 2, 240)]
    values = np.resize(np.float32(awkward), (len(places), 2))
    np.put(grad, places, values[:, 0])
    np.put(residual, places, values[:, 1])
    return grad, residual


def numpy_quantize(grad, residual):
    neg, pos = np.float32([NEG, POS])
    with np.errstate(invalid="ignore", over="ignore"):
        total = grad + residual
    cases = [~np.isfinite(total), total >= pos, total <= neg]
    codes = np.select(cases, [3, 1, 2]).ravel()
    packed = np.zeros(-(-grad.size // 16), np.uint32)
    slabs, words = np.divmod(np.arange(grad.size), max(len(packed), 1))
    np.add.at(packed, words, (codes << (2 * slabs)).astype(np.uint32))
    return packed, np.select(cases, [residual, total - pos, total - neg], total)


def messages(senders, size):
    """Words from several senders, few enough of them "not finite", and the sum they stand for."""
    rare = 0.05 / senders
    words = -(-size // 16)
    chances = [0.4 - rare, 0.3, 0.3, rare]
    codes = np.random.default_rng(3).choice(4, (senders, 16, words), p=chances)
    packed = (codes << (2 * np.arange(16)[:, None])).sum(1).astype(np.uint32)
    return packed, np.array([0, POS, NEG, np.nan])[codes].sum(0).ravel()[:size]


def check_quantize(quantize, shape):
    expected = numpy_quantize(*inputs(shape))
    grad, residual = map(jnp.asarray, inputs(shape))
    result = quantize(grad, residual, NEG, POS)
    assert_same_bits(result, expected)
    assert_same_bits(result, jax.jit(two_bit_xla.quantize)(grad, residual, NEG, POS))


def check_dequantize_sum(dequantize_sum, senders, size):
    packed, expected = messages(senders, size)
    total = dequantize_sum(packed, size, NEG, POS)
    np.testing.assert_allclose(total, expected, atol=2e-7 * senders)
    xla = jax.jit(two_bit_xla.dequantize_sum, static_argnums=1)
    assert_same_bits(total, xla(packed, size, NEG, POS))


@pytest.mark.parametrize(
    "shape",
    [(0,), (3, 5, 7), slow(())]
    + [slow((size,)) for size in (16, 17, ROW - 1, ROW, ROW + 1, RAGGED)]
    + [slow((512, 1024)), slow((4, 0, 2))],
    ids=str,
)
def test_quantize_matches_xla_and_numpy(shape):
    check_quantize(two_bit_pallas.quantize, shape)


@pytest.mark.parametrize(
    ("senders", "size"),
    [
        (2, 0),
        (1, 1),
        slow(3, RAGGED),
        slow(40, 50 * ROW + 1),  # so many senders that the blocks get shorter
        slow(2, 4 * ROW),
        slow(8, 105),
        slow(_tpu.MOST_SENDERS, 9 * ROW),
        slow(_tpu.MOST_SENDERS + 1, 105),
    ],
)
def test_dequantize_sum_matches_xla_and_numpy(senders, size):
    check_dequantize_sum(two_bit_pallas.dequantize_sum, senders, size)


@pytest.mark.parametrize(
    "levels",
    [
        {"threshold": 0.1},
        slow({"neg_threshold": NEG, "pos_threshold": POS}),
        slow({"neg_threshold": -3e38, "pos_threshold": 1e-30}),
    ],
    ids=str,
)
@pytest.mark.slow
def test_public_methods_match_xla_and_leave_their_arguments_alone(levels):
    def round_trip(implementation):
        compressor = TwoBit(**levels, implementation=implementation)
        grad, residual = map(jnp.asarray, inputs((3, 5, 7)))
        packed, after = compressor.quantize(grad, residual)
        assert_same_bits((grad, residual), inputs((3, 5, 7)))
        return packed, after, compressor.dequantize(packed, grad.shape)

    assert_same_bits(round_trip("pallas"), round_trip("xla"))


@pytest.mark.slow
@pytest.mark.parametrize("setting", [jax.disable_jit, jax.enable_x64])
def test_global_settings_change_nothing(setting):
    with setting(True):
        check_quantize(two_bit_pallas.quantize, (105,))
        check_dequantize_sum(two_bit_pallas.dequantize_sum, 3, 105)


@pytest.mark.parametrize(
    ("platform", "size"),
    [
        *(slow("gpu", size) for size in (1, 6 * ROW - 77, 8 * ROW)),
        slow("tpu", 256 * ROW - 77),  # this interpreter cannot alias a ragged block
    ],
)
def test_in_the_interpreter_that_models_the_memory(platform, size, monkeypatch):
    """These interpreters refuse reads out of bounds and fill unwritten memory with NaN."""
    launcher, parameters = INTERPRETERS[platform]
    for name in ("quantize", "dequantize_sum"):
        kernel = partial(getattr(launcher, name), interpret=parameters())
        monkeypatch.setattr(two_bit_pallas, f"_{name}", jax.jit(kernel))
    with jax.default_device(jax.devices("cpu")[0]):
        # Unwrapped, so that no cached trace stands in for the patched kernels.
        check_quantize(two_bit_pallas.quantize.__wrapped__, (size,))
        check_dequantize_sum(two_bit_pallas.dequantize_sum.__wrapped__, 2, size)


def replica_count(mode, wanted):
    return wanted if mode == "vmap" or jax.default_backend() == "cpu" else 1


@pytest.mark.parametrize(
    ("mode", "threshold", "replicas"),
    [
        ("checked", "auto", 2),
        slow("vmap", "auto", 2),
        slow("pmap", 0.7, 1),
        slow("unchecked", 0.7, 8),
        slow("vmap", 0.7, 3),
    ],
)
@pytest.mark.accelerator
@pytest.mark.slow
def test_reducer_gives_the_same_bits_over_scanned_steps(mode, threshold, replicas):
    grads = normal(0, replica_count(mode, replicas), 3, 7, 11)
    grads[0, 1, 2, 3] = np.inf

    def steps(implementation):
        compressor = TwoBit(threshold, implementation=implementation)
        return run_steps(gr.DistributedGradReducer(compression=compressor), grads, mode=mode)

    reduced, *states = steps("pallas")
    assert np.isfinite(reduced[0]).all(axis=(1, 2)).tolist() == [True, False, True]
    assert_same_bits((reduced, *states), steps("xla"))


def mosaic_calls(function, *args, platform):
    """The lines that call one of the platform's kernels, and the whole lowered program."""
    if jax.default_backend() not in ("cpu", {"cuda": "gpu"}.get(platform, platform)):
        pytest.skip("another kind of accelerator")
    text = function.trace(*args).lower(lowering_platforms=(platform,)).as_text()
    return re.findall(rf"custom_call @{CUSTOM_CALLS[platform]}.*", text), text


@pytest.mark.parametrize("platform", CUSTOM_CALLS)
@pytest.mark.parametrize(
    ("size", "x64"), [(2**24, False), slow(1, False), slow(RAGGED, True), slow(6 * ROW, True)]
)
def test_public_methods_lower_to_mosaic(platform, size, x64):
    compressor = TwoBit(implementation="pallas")
    values = jax.ShapeDtypeStruct((size,), jnp.float32)
    words = jax.ShapeDtypeStruct((-(-size // 16),), jnp.uint32)
    quantize, dequantize = compressor.quantize, partial(compressor.dequantize, shape=size)
    with jax.enable_x64(x64):
        [call], first = mosaic_calls(jax.jit(quantize), values, values, platform=platform)
        [_], second = mosaic_calls(jax.jit(dequantize), words, platform=platform)
    assert re.search(r"output_operand_alias<[^>]*operand_index = 2", call), "the residual is copied"
    assert ("stablehlo.pad" in first + second) == (size % ROW != 0)


@pytest.mark.parametrize("platform", CUSTOM_CALLS)
@pytest.mark.parametrize("mode", ["checked", slow("vmap"), slow("pmap")])
def test_reducer_lowers_to_mosaic(platform, mode):
    reducer = gr.DistributedGradReducer(compression=TwoBit("auto", implementation="pallas"))
    grads = normal(0, replica_count(mode, 2), 3 * ROW + 1)
    update = mapped(lambda grad: reducer.update(grad, reducer.init(grad)), mode, len(grads))
    calls, _ = mosaic_calls(jax.jit(update) if mode == "pmap" else update, grads, platform=platform)
    assert len(calls) == 2


@pytest.mark.slow
@pytest.mark.parametrize("topology", ["v4:2x2x1", "v5e:2x2", "v5p:2x2x1", "v6e:2x2"])
def test_the_tpu_compiler_accepts_the_kernels(topology, monkeypatch):
    """libtpu checks tiling and VMEM for a chip that is not there."""
    if jax.default_backend() != "cpu":
        pytest.skip("the other tests compile for this accelerator")
    monkeypatch.setenv("TPU_SKIP_MDS_QUERY", "1")  # or libtpu asks a cloud metadata server
    monkeypatch.setenv("TPU_ACCELERATOR_TYPE", "v5litepod-4")
    monkeypatch.setenv("TPU_WORKER_HOSTNAMES", "localhost")
    monkeypatch.setenv("TPU_WORKER_ID", "0")
    pytest.importorskip("libtpu")
    chip = topologies.get_topology_desc(topology, "tpu").devices[0]
    on_chip = partial(jax.ShapeDtypeStruct, sharding=NamedSharding(Mesh([chip], "chip"), P()))
    quantize = jax.jit(TwoBit(implementation="pallas").quantize, donate_argnums=1)

    for size, senders in [(1, 1), (3 * ROW, 3), (RAGGED, _tpu.MOST_SENDERS), (2**24, 8)]:
        values, words = on_chip((size,), jnp.float32), -(-size // 16)
        packed = on_chip((senders, words), jnp.uint32)
        for lowered in (
            quantize.lower(values, values),
            two_bit_pallas.dequantize_sum.lower(packed, size, NEG, POS),
        ):
            compiled = lowered.compile()
            assert CUSTOM_CALLS["tpu"] in compiled.as_text()
            assert size != 2**24 or compiled.memory_analysis().temp_size_in_bytes < 4 * size


@pytest.mark.slow
def test_the_default_implementation_does_not_import_pallas():
    script = (
        "import sys, numpy, gradreduce\n"
        "gradreduce.compression.TwoBit().quantize(numpy.ones(3), numpy.ones(3))\n"
        "assert 'jax.experimental.pallas' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], check=True, env={"JAX_PLATFORMS": "cpu"})
