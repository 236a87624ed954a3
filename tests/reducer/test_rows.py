import jax
import jax.numpy as jnp
import numpy as np
import pytest
from replicas import MODES, agreed, assert_close, normal, run

import gradreduce as gr

Reducer = gr.DistributedGradReducer


def numpy_table(indices, values, rows):
    table = np.zeros((rows + 1, values.shape[-1]))
    np.add.at(table, indices.ravel(), values.reshape(-1, values.shape[-1]))
    return table[:rows]


def test_repeated_rows_add_up_and_padding_is_ignored():
    rows = gr.RowTensor([7, 7, 9, 7, 2], np.float32([[1], [2], [np.nan], [4], [8]]), (9, 1))
    assert rows.to_dense().ravel().tolist() == [0, 0, 8, 0, 0, 0, 0, 7, 0]
    merged = jax.jit(gr.RowTensor.coalesce)(rows)
    assert merged.indices.tolist() == [2, 7, 9, 9, 9]
    assert merged.values.ravel().tolist() == [8, 7, 0, 0, 0]
    assert_close((rows + merged).to_dense(), 2 * rows.to_dense())


@pytest.mark.slow
def test_narrow_dtypes_lose_nothing():
    rows = gr.RowTensor(np.uint8([200] * 4), jnp.array([256, 1, 1, 2], jnp.bfloat16), (300,))
    assert rows.to_dense()[200] == rows.coalesce().values[0] == 260
    assert rows.coalesce().indices.tolist() == [200, 300, 300, 300]


def test_no_rows():
    def reduce(x):
        return Reducer(compression="fp16")(gr.RowTensor(jnp.zeros(0, int), x, (2, 3))).coalesce()

    reduced = agreed(run(reduce, np.zeros((2, 0, 3), np.float32), mode="checked"))
    assert reduced.to_dense().tolist() == [[0] * 3] * 2


@pytest.mark.parametrize("stray", [-1, 5])
def test_a_traced_stray_index_is_loud_unless_its_row_is_zero(stray):
    dense = jax.jit(lambda index, value: gr.RowTensor(index, value, (4,)).to_dense())
    assert np.isnan(dense(np.array([stray]), np.float32([1]))).any()
    assert dense(np.array([stray]), np.float32([0])).tolist() == [0] * 4


@pytest.mark.parametrize("mode", MODES)
def test_rows_are_gathered_in_replica_order(mode):
    indices, values = np.int32([[7, 7], [2, 10], [0, 7]]), normal(0, 3, 2, 4)

    def reduce(indices, values):
        grads = {"table": gr.RowTensor(indices, values, (10, 4)), "dense": values}
        two_bit = Reducer(compression="2bit", mean=False)
        return (
            Reducer()(grads)["table"],
            Reducer(compression="fp16", degree=2)(grads)["table"],
            two_bit.update(grads, two_bit.init(grads))[0]["table"],
            Reducer()(grads, weight=indices[0])["table"],
        )

    results = agreed(run(reduce, indices, values, mode=mode))
    assert all(rows.indices.tolist() == [7, 7, 2, 10, 0, 7] for rows in results)
    plain, half, untouched, weighted = (rows.values.reshape(3, 2, 4) for rows in results)
    assert_close(plain, values / 3)
    assert_close(half, values.astype(np.float16) / 2)
    assert_close(untouched, values, 0, 0)
    assert_close(weighted, values * indices[:, :1, None] / 9)


@pytest.mark.parametrize(
    ("sparse_as_dense", "count", "length"), [(True, 2, 10), ("auto", 4, 16), ("auto", 5, 10)]
)
@pytest.mark.slow
def test_sparse_as_dense(sparse_as_dense, count, length):
    indices = np.random.default_rng(0).integers(0, 11, (4, count))
    values = normal(0, 4, count, 3)
    reducer = Reducer(sparse_as_dense=sparse_as_dense)
    rows = agreed(run(reducer, gr.RowTensor(indices, values, (10, 3)), mode="checked"))
    assert len(rows.indices) == length
    assert_close(rows.to_dense(), numpy_table(indices, values, 10) / 4)


@pytest.mark.parametrize(
    ("indices", "values", "shape", "message"),
    [
        ([0.5], [[1.0]], (3, 1), "must be integers"),
        ([0, 1], [[1.0]], (3, 1), "one row of values for each"),
        ([0], [[1.0, 2.0]], (3, 1), "one row of values for each"),
        (0, [1.0], (3, 1), "1-D indices"),
        ([0], [1.0], (), "dense_shape"),
        ([0], [1.0], 3, "dense_shape"),
        ([-1], [1.0], (3,), "To pad, use the row count, 3"),
        ([4], [1.0], (3,), "outside a table of 3 rows"),
    ],
)
def test_malformed_rows(indices, values, shape, message):
    with pytest.raises((TypeError, ValueError), match=message):
        gr.RowTensor(indices, values, shape)


def test_rows_spoilt_after_construction_are_refused():
    rows = gr.RowTensor([0], [1.0], (3,))
    with pytest.raises(TypeError, match="is_leaf"):
        jax.tree.map(lambda x: x * 0.5, rows).to_dense()
    with pytest.raises(ValueError, match="unreplicate"):
        gr.replicate(rows).to_dense()


def test_functions_of_a_leaf_see_the_tables_shape():
    reducer = Reducer(
        allreduce_filter=lambda _, leaf: (leaf.ndim, leaf.shape) == (2, (20, 1)),
        compression=lambda _, leaf: "bf16" if leaf.size == 20 else "none",
    )
    reduced = run(lambda x: reducer(gr.RowTensor([3], x, (20, 1))), np.float32([[[257]], [[2]]]))
    assert agreed(reduced).values.ravel().tolist() == [128, 1]


@pytest.mark.parametrize(("is_shared", "expected"), [(True, [1, 2]), (False, [2])])
def test_a_mask_may_be_mapped_from_the_gradients(is_shared, expected):
    grads = {"table": gr.RowTensor(np.int32([[0], [1]]), np.float32([[2], [4]]), (3,))}
    reducer = Reducer(allreduce_filter=jax.tree.map(lambda _: is_shared, grads))
    assert run(reducer, grads)["table"].values[0].tolist() == expected
