"""Sums that stop at a replica's own part, and sums in two levels."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from replicas import assert_close, assert_same_bits, devices, normal
from user_compressors import RoundingWithResidual

import gradreduce as gr
from gradreduce.compression import Quantized, TwoBit
from gradreduce.reducer import flush_window, reduce_window

Reducer = gr.DistributedGradReducer
AXES = ("host", "chip")
SHAPES = {"matrix": (48, 64), "vector": (400,), "stack": (3, 40, 32), "odd": (7, 33), "one": ()}
SPLITS = {"['matrix']": 1, "['vector']": 0, "['stack']": 1}
MATRIX = jax.ShapeDtypeStruct((1024, 1024), jnp.float32)
slow = pytest.mark.slow


def on_grid(function, checked):
    def on_blocks(*args):
        result = function(*jax.tree.map(lambda x: x[0], args))
        return jax.tree.map(lambda x: x[None], result)

    mesh = Mesh(np.array(devices(8)).reshape(4, 2), AXES)
    specs = {"in_specs": P(AXES), "out_specs": P(AXES)}
    return jax.jit(jax.shard_map(on_blocks, mesh=mesh, **specs, check_vma=checked))


@pytest.mark.parametrize(
    ("compression", "over", "scatters", "checked", "error"),
    [
        pytest.param("int4", "host", True, True, 0.25, marks=slow),
        ("none", None, True, False, 1e-6),
        pytest.param("int8", "host", False, True, 0.02, marks=slow),
        pytest.param("int2", None, True, False, 0.6, marks=slow),
        pytest.param("fp16", "chip", True, True, 1e-3, marks=slow),
        ("bf16", "host", False, False, 1e-2),
        pytest.param(TwoBit("auto"), "chip", True, False, 0.8, marks=slow),
        pytest.param("topk", "host", False, True, 1, marks=slow),
        pytest.param("powersgd", "host", True, True, 1, marks=slow),
        pytest.param(RoundingWithResidual(), "chip", False, False, 0.02, marks=slow),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_replicas_agree_and_nothing_is_lost(compression, over, scatters, checked, error):
    reducer = Reducer(AXES, compression=compression, compress_over=over)
    splits = SPLITS if scatters else {}
    grads = {key: normal(i, 8, 3, *shape) for i, (key, shape) in enumerate(SHAPES.items())}
    grads["matrix"][5, 1, 2, 3] = np.nan

    def steps(grads):
        def step(state, grads):
            result = reduce_window(reducer, grads, state, scatter=splits)
            return result.state, (result.grads, result.state.compressor)

        return jax.lax.scan(step, reducer.init(jax.tree.map(lambda x: x[0], grads)), grads)[1]

    reduced, states = jax.device_get(on_grid(steps, checked)(grads))
    for key, given in grads.items():
        path, got = f"['{key}']", reduced[key]
        if path in splits:
            got = np.concatenate(got, axis=1 + splits[path])
        else:
            assert all(other.tobytes() == got[0].tobytes() for other in got)
            got = got[0]
        exact, clean = given.mean(0), [0, 2] if key == "matrix" else [0, 1, 2]
        assert np.linalg.norm(got[0] - exact[0]) <= error * np.linalg.norm(exact[0]) or key == "one"
        assert np.isfinite(got[1]).all() == (key != "matrix")
        if path in states:
            left = states[path]["residual"]
            assert_close(got[clean].sum(0) + left[:, 2].mean(0), exact[clean].sum(0), atol=1e-5)
            if key == "matrix":
                assert_same_bits(left[:, 1], left[:, 0])


def test_only_the_slow_axis_is_compressed_and_it_carries_one_devices_part():
    reducer = Reducer(AXES, compression="int4", compress_over="host")
    traffic = reducer.traffic(MATRIX, {"host": 4, "chip": 8})
    assert traffic.by_axis["chip"] == pytest.approx(2 * 4 * 2**20 * 7 / 8, rel=1e-4)
    assert traffic.by_axis["host"] == pytest.approx(2 * 2**20 / 8 / 2 * 3 / 4, rel=0.08)
    assert traffic.bytes_per_step == sum(traffic.by_axis.values())
    assert "over 'host'" in str(traffic)

    update = on_grid(lambda x: reducer.update(x, reducer.init(x))[0], checked=False)
    moved = list(moved_between_hosts(update.trace(jnp.zeros((8, 256, 256))).jaxpr))
    assert moved and "float32" not in moved


def moved_between_hosts(jaxpr):
    for equation in jaxpr.eqns:
        if "host" in equation.params.get("axis_name", ()) and equation.invars:
            yield equation.invars[0].aval.dtype.name
        if "jaxpr" in equation.params:
            yield from moved_between_hosts(equation.params["jaxpr"])


@pytest.mark.parametrize(
    ("spec", "compression", "sent"),
    [
        (P(), "bf16", 2 * 2 * 3 / 4),
        (P(None, "model"), "bf16", 2 * 3 / 4),
        (P("data"), "none", 4 * 3 / 4),
        (P("model", "data"), Quantized(8, error_feedback=False), 3 / 4 / 2),
    ],
)
def test_traffic_counts_a_devices_shard(spec, compression, sent):
    mesh = jax.sharding.AbstractMesh((4, 2), ("data", "model"))
    like = MATRIX.update(sharding=NamedSharding(mesh, spec))
    traffic = Reducer(compression=compression).traffic(like, mesh.shape)
    assert traffic.bytes_per_step == pytest.approx(sent * 2**20, rel=0.03)


def test_a_short_window_can_be_flushed_and_an_empty_one_stays():
    reducer = Reducer(accumulation_steps=3)

    def steps(grad):
        empty = flush_window(reducer, grad, reducer.init(grad))
        short = flush_window(reducer, grad, reducer.update(grad, empty.state)[1])
        return [(x.grads, x.counts, x.state.windows, x.state.micro_step) for x in (empty, short)]

    results = jax.jit(jax.vmap(steps, axis_name="data"))(np.float32([1, 3]))
    assert jax.tree.map(lambda x: x[0].item(), results) == [(0, False, 0, 0), (2, True, 1, 0)]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Reducer(AXES, compress_over="rack"), "one or several of the reducer's axes"),
        (lambda: Reducer(AXES, compress_over=()), "one or several of the reducer's axes"),
        (lambda: Reducer(AXES, compress_over="host").traffic(MATRIX, 8), "size of each"),
        (lambda: Reducer(AXES).traffic(MATRIX, {"host": 2}), r"replicas\['chip'\]"),
    ],
)
def test_bad_use(call, message):
    with pytest.raises(ValueError, match=message):
        call()
