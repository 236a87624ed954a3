"""Wide ids, huge tables, and sums of repeated rows that every device must round alike."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from replicas import agreed, assert_close, normal, run

import gradreduce as gr
from gradreduce.core import row_tensor

WIDE = 2**32 + 1
TABLE = np.float32([10, 20, 30, 40])


def gradient(table, declared, used):
    def loss(params):
        return gr.embedding_lookup(params["t"], used).sum()

    return gr.sparse_value_and_grad(loss, lambda: {"t": declared})({"t": table})[1]["t"]


WAYS_IN = {
    "lookup": lambda ids: gr.embedding_lookup(TABLE, ids),
    "declared": lambda ids: gradient(TABLE, ids, np.array([1])),
    "looked up": lambda ids: gradient(TABLE, np.array([1]), ids),
    "RowTensor": lambda ids: gr.RowTensor(ids, TABLE[:1], (4,)),
}


@pytest.mark.parametrize("way", WAYS_IN)
def test_wide_ids_never_wrap_around_to_a_real_row(way):
    for ids in (
        np.int64([WIDE]),
        np.uint64([WIDE]),
        np.int64([2 - WIDE]),
        [WIDE],
        [np.int64(WIDE)],
    ):
        with pytest.raises(ValueError, match=str(ids[0])):
            jax.eval_shape(functools.partial(WAYS_IN[way], ids))


def test_wide_ids_are_refused_when_mapped_into_a_row_tensor():
    rows = jax.tree.map(lambda x: x + 2**32, gr.RowTensor(np.int64([1]), TABLE[:1], (4,)))
    for use in (rows.to_dense, rows.coalesce, lambda: gr.apply_updates(TABLE, rows)):
        with pytest.raises(ValueError, match="wrap around to fit int32"):
            use()


def test_in_64_bits_a_wide_id_is_one_more_bad_id():
    with jax.enable_x64():
        found = jax.jit(gr.embedding_lookup)(TABLE, np.int64([1, WIDE]))
    np.testing.assert_array_equal(found, [20, np.nan])


def test_a_table_of_too_many_rows_for_32_bits_is_refused():
    table = jax.ShapeDtypeStruct((2**31,), jnp.float32)
    for use in (
        lambda table: gr.embedding_lookup(table, 1),
        lambda table: gradient(table, 1, 1),
        lambda table: gr.RowTensor([1], [1.0], table.shape),
    ):
        with pytest.raises(ValueError, match="2,147,483,648 rows needs 64-bit ids"):
            jax.eval_shape(use, table)


def test_in_64_bits_it_works():
    def merged(narrow, wide):
        first, second = (gr.RowTensor(ids, jnp.ones(2), (2**33,)) for ids in (narrow, wide))
        return (first.coalesce() + second).coalesce()

    with jax.enable_x64():
        rows = jax.jit(merged)(np.int32([1, 1]), np.int64([WIDE, 1]))
        table = jax.ShapeDtypeStruct((2**33,), jnp.float32)
        grad = jax.eval_shape(lambda table: gradient(table, WIDE, WIDE), table)
    assert rows.indices.tolist() == [1, WIDE, 2**33, 2**33]
    assert rows.values.tolist() == [3, 1, 0, 0]
    assert grad.indices.dtype == np.int64


def stepped(optimizer, table, rows):
    return gr.apply_updates(table, optimizer.update(rows, optimizer.init(table))[0])


@pytest.mark.parametrize(
    "use",
    [
        lambda _, rows: rows.to_dense(),
        lambda _, rows: rows.coalesce(),
        gr.apply_updates,
        lambda table, rows: gr.apply_updates(table.astype(jnp.bfloat16), rows),
        functools.partial(stepped, gr.rowwise_sgd(0.1)),
        functools.partial(stepped, gr.rowwise_adagrad(0.1)),
    ],
    ids=["to_dense", "coalesce", "apply_updates", "narrow", "sgd", "adagrad"],
)
def test_a_gpu_never_scatters_repeated_rows(use):
    # The table also has more than 2**31 elements.
    table = jax.ShapeDtypeStruct((2**26, 64), jnp.float32)
    rows = gr.RowTensor(np.int32([3, 3, 5]), normal(0, 3, 64), table.shape)
    text = jax.jit(use).trace(table, rows).lower(lowering_platforms=("cuda",)).as_text()
    scatters = re.findall(r"stablehlo\.scatter\".*", text)
    assert scatters
    assert all("unique_indices = true" in scatter for scatter in scatters)


@pytest.mark.parametrize("shape", [(), (2, 3)])
def test_the_sum_that_a_gpu_takes_is_right(shape):
    ids = np.int32([[5, 0, 5, 9, 2, 5, 0, 9, 8, 5, 5], [9] * 11])
    table, values = normal(0, 9, *shape), normal(1, *ids.shape, *shape)
    values[ids == 9] = np.nan  # padding
    values[0, 4] = np.inf
    expected = np.stack([np.concatenate([table, table[:1]])] * 2)
    np.add.at(expected, (np.arange(2)[:, None], ids), values)
    found = jax.jit(jax.vmap(row_tensor._add_sorted, (None, 0, 0)))(table, ids, values)
    assert_close(found, expected[:, :9])


def test_rows_can_be_differentiated_into_a_table_that_all_replicas_share():
    def derivative(ids):
        def loss(values):
            return gr.apply_updates(TABLE, gr.RowTensor(ids, values, (4,))) @ TABLE

        return jax.grad(loss)(gr.per_replica(jnp.ones(3), "data"))

    found = run(derivative, np.int32([[3, 0, 3]] * 2), mode="checked")
    assert agreed(found).tolist() == [40, 10, 40]
