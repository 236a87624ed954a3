import jax
import jax.numpy as jnp
import numpy as np
import pytest
from replicas import cases, collectives

import gradreduce as gr

Reducer = gr.DistributedGradReducer
MATRIX = jax.ShapeDtypeStruct((1024, 1024), jnp.float32)


def rows_like(count, shape):
    values = jax.ShapeDtypeStruct((count, *shape[1:]), jnp.float32)
    return gr.RowTensor(jax.ShapeDtypeStruct((count,), jnp.int32), values, shape)


@pytest.mark.parametrize(
    ("replicas", "bits"), [(1, 0), (2, 2), (8, 10 * 7 / 8), (32, 10 * 31 / 32)]
)
def test_two_bit_traffic_is_the_real_figure(replicas, bits):
    traffic = Reducer(compression="2bit").traffic(MATRIX, replicas)
    assert traffic.bytes_per_step == pytest.approx(2**20 * bits / 8, abs=8)
    assert traffic.uncompressed_bytes_per_step == 2 * 4 * 2**20 * (replicas - 1) // replicas


@pytest.mark.parametrize(
    ("compression", "saving"),
    [("fp16", 1.95), ("bf16", 1.95), ("int8", 3.5), ("2bit", 6), ("1bit", 12)],
)
def test_savings_last_to_64_replicas(compression, saving):
    assert Reducer(compression=compression).traffic(MATRIX, 64).saving >= saving


@pytest.mark.parametrize("compression", ["2bit", "1bit", "int8", "topk"])
def test_traffic_is_bounded_however_many_replicas(compression):
    assert Reducer(compression=compression).traffic(jnp.ones(1000), 4096).saving >= 1


def test_local_leaves_cost_nothing_and_windows_spread_the_cost():
    reducer = Reducer(allreduce_filter=[True, False], accumulation_steps=4)
    assert reducer.traffic([MATRIX, MATRIX], 2).bytes_per_step == 2**20


def test_rows():
    assert Reducer().traffic(rows_like(10, (1000, 8)), 4).bytes_per_step == 3 * 10 * (4 + 32)
    half = Reducer(compression="bf16").traffic(rows_like(10, (1000, 8)), 4)
    assert half.bytes_per_step == 3 * 10 * (4 + 16)
    crowded = Reducer(sparse_as_dense="auto").traffic(rows_like(1000, (100, 8)), 4)
    assert crowded.bytes_per_step == crowded.uncompressed_bytes_per_step == 100 * 8 * 4 * 1.5


@pytest.mark.parametrize(
    ("compression", "count"),
    cases(
        *((name, 2) for name in ("fp16", "int8", "int2", "2bit", "powersgd")),
        *((name, 4) for name in ("bf16", "int4", "2bit", "1bit", "topk")),
        quick=[("fp16", 2), ("int4", 4)],
    ),
)
def test_the_compiled_program_moves_the_reported_bytes(compression, count):
    reducer = Reducer(compression=compression)
    grads = np.ones((count, 128, 256), np.float32)
    found = collectives(lambda g: reducer.update(g, reducer.init(g))[0], grads)
    assert not [entry for entry in found if entry[1] == "f32" and entry[2] >= grads[0].size / 8]
    sent = sum(
        size * int(dtype.lstrip("usfb")) / 8 * (count - 1) / count * (2 if "reduce" in name else 1)
        for name, dtype, size in found
    )
    assert sent == pytest.approx(reducer.traffic(grads[0], count).bytes_per_step, rel=0.01)


def test_the_report_prints_as_a_table():
    traffic = Reducer(compression="bf16").traffic({f"<w{i}>": jnp.ones(500) for i in range(25)}, 2)
    lines = str(traffic).splitlines()
    assert lines[1].split()[1:] == ["float32[500]", "Compression.bf16", "1,000", "2,000", "2.0x"]
    assert lines[-2].startswith("5 more")
    assert lines[-1].split()[-3:] == ["25,000", "50,000", "2.0x"]
    assert "&lt;w0&gt;" in traffic._repr_html_()


def test_sixteen_bits_do_not_inflate_a_scalar():
    assert Reducer(compression="fp16").traffic(jnp.ones(()), 64).saving == 1


def test_a_summable_bfloat16_payload_saves_nothing_on_a_cpu():
    class Cast(gr.Compressor):
        summable = True
        compress = staticmethod(gr.Compression.bf16.compress)
        decompress = staticmethod(gr.Compression.bf16.decompress)

    reducer = Reducer(compression=Cast)
    assert ("all-reduce", "f32", 1000) in collectives(reducer, jnp.ones((2, 1000)))
    assert reducer.traffic(jnp.ones(1000), 2).saving == pytest.approx(1, abs=0.01)
