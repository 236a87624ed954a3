import jax
import jax.numpy as jnp
import numpy as np
import pytest
from replicas import agreed, assert_close, normal, run

import gradreduce as gr

PARAMS = {"words": normal(0, 50, 4), "nested": {"tags": normal(1, 9, 4)}, "out": normal(2, 4)}
BATCH = {"words": np.int32([[7, 7, 3], [49, 0, 7]]), "tags": np.uint8([8, 1])}


def rows(batch):
    return {"words": [batch["words"], batch["tags"]], "nested/tags": batch["tags"]}


def model(lookup, params, batch):
    @jax.checkpoint
    def layer(params, hidden, ids):
        return jnp.tanh(hidden + jax.jit(lookup)(params["words"], ids))

    def body(carry, ids):
        return (carry[0], layer(*carry, ids)), None

    start = lookup(params["nested"]["tags"], batch["tags"]) * lookup(params["words"], batch["tags"])
    (_, hidden), _ = jax.lax.scan(body, (params, start), batch["words"].T)
    return jnp.sum(hidden @ params["out"])


def sparse_loss(params, batch):
    return model(gr.embedding_lookup, params, batch)


def dense_loss(params, batch):
    return model(lambda table, ids: jnp.asarray(table)[ids], params, batch)


DENSE = jax.jit(jax.value_and_grad(dense_loss))


def dense(grads):
    is_rows = lambda x: isinstance(x, gr.RowTensor)  # noqa: E731
    return jax.tree.map(lambda x: x.to_dense() if is_rows(x) else x, grads, is_leaf=is_rows)


@pytest.mark.slow
def test_equals_the_dense_gradient_through_jit_scan_and_remat():
    value, grads = jax.jit(gr.sparse_value_and_grad(sparse_loss, rows))(PARAMS, BATCH)
    assert grads["words"].indices.tolist() == [0, 1, 3, 7, 8, 49, 50, 50]
    assert_close((value, jax.jit(dense)(grads)), DENSE(PARAMS, BATCH))


@pytest.mark.parametrize(
    "mode", ["checked", *(pytest.param(mode, marks=pytest.mark.slow) for mode in ("pmap", "vmap"))]
)
def test_reduces_to_the_whole_batch_gradient(mode):
    def gradient(batch):
        params = gr.per_replica(jax.tree.map(jnp.asarray, PARAMS), "data")
        _, grads = gr.sparse_value_and_grad(sparse_loss, rows)(params, batch)
        return dense(gr.DistributedGradReducer(mean=False)(grads))

    reduced = agreed(run(gradient, jax.tree.map(lambda x: x[:, None], BATCH), mode=mode))
    assert_close(reduced, DENSE(PARAMS, BATCH)[1])


def test_a_replicated_table_still_gets_its_own_rows_under_checked_shard_map():
    def gradient(ids):
        loss = lambda p, ids: gr.embedding_lookup(p["t"], ids).sum()  # noqa: E731
        _, grads = gr.sparse_value_and_grad(loss, lambda ids: {"t": ids})({"t": jnp.ones(3)}, ids)
        return gr.DistributedGradReducer()(grads)["t"].to_dense()

    assert agreed(run(gradient, np.int32([[0, 0], [2, 0]]), mode="checked")).tolist() == [
        1.5,
        0,
        0.5,
    ]


def test_a_replicated_table_with_replicated_ids_is_not_summed_twice():
    def gradient(x):
        loss = lambda p: (gr.embedding_lookup(p["t"], jnp.array([1])) * x).sum()  # noqa: E731
        _, grads = gr.sparse_value_and_grad(loss, lambda: {"t": jnp.array([1])})({"t": jnp.ones(3)})
        return gr.DistributedGradReducer()(grads)["t"].to_dense()

    with pytest.raises(ValueError, match=r"gr\.per_replica"):
        run(gradient, np.float32([1, 3]), mode="checked")


def test_nothing_table_sized_is_made():
    params = {**PARAMS, "words": jax.ShapeDtypeStruct((10**6, 4), jnp.float32)}
    compiled = jax.jit(gr.sparse_value_and_grad(sparse_loss, rows)).lower(params, BATCH).compile()
    memory = compiled.memory_analysis()
    assert memory.temp_size_in_bytes + memory.output_size_in_bytes < 10**5


def gradient_of(use, declared, *args):
    def table_of(params, declared, *args):
        _, grads = gr.sparse_value_and_grad(use, lambda *_: {"t": declared})(params, *args)
        return grads["t"].to_dense()

    return jax.jit(table_of)({"t": np.ones((5, 2), np.float32)}, np.array(declared), *args)


@pytest.mark.parametrize(("declared", "used"), [(1, 2), (5, 5), (9, 9), (-1, -1), (4, -1)])
def test_a_bad_id_is_loud(declared, used):
    grads = gradient_of(lambda p, ids: gr.embedding_lookup(p["t"], ids).sum(), [declared], used)
    assert np.isnan(grads).any()


@pytest.mark.parametrize("bad", [-1, 5])
def test_a_bad_id_is_loud_in_a_dense_table_too(bad):
    both = jax.jit(jax.value_and_grad(lambda table, ids: gr.embedding_lookup(table, ids).sum()))
    value, grad = both(np.ones((5, 2)), bad)
    assert np.isnan(value)
    assert np.isnan(grad).any()


@pytest.mark.parametrize(
    "use",
    [
        lambda p: (jnp.ones(2) @ p["t"].T).sum(),
        lambda p: (jnp.ones(5) @ p["t"]).sum(),
        lambda p: p["t"][0].sum(),
        lambda p: (p["t"] ** 2).sum(),
        lambda p: jnp.asarray(p["t"]).sum(),
        lambda p: jnp.einsum("ij->", p["t"]),
        lambda p: jnp.sum(p["t"]),
        lambda p: gr.embedding_lookup(jax.tree.map(lambda x: x * 0.5, p)["t"], 1).sum(),
    ],
)
def test_a_dense_use_is_refused(use):
    with pytest.raises(TypeError, match=r"params\['t'\] is declared in rows="):
        gradient_of(use, [1])


def test_weight_decay_over_the_whole_tree_is_loud():
    grads = gradient_of(lambda p: sum(jnp.sum(x**2) for x in jax.tree.leaves(p)), [1])
    assert np.isnan(grads).any()


def test_a_table_can_be_cast():
    def use(params):
        return gr.embedding_lookup(params["t"].astype(jnp.bfloat16), jnp.array([1, 1])).sum()

    assert gradient_of(use, [1])[:, 0].tolist() == [0, 2, 0, 0, 0]


@pytest.mark.parametrize(
    ("declared", "message"),
    [
        ({"word": [0]}, "matches 0 parameters.*nested/tags"),
        ({"words": np.ones(2)}, "ids must be integers"),
        (np.int32([0]), "must return a dict"),
    ],
)
def test_bad_declarations(declared, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jax.eval_shape(gr.sparse_value_and_grad(sparse_loss, lambda _: declared), PARAMS, BATCH)


def test_wrap_refuses_a_sparse_table():
    wrapped = gr.DistributedGradReducer().wrap(sparse_loss)
    with pytest.raises(TypeError, match="sparse rows"):
        run(lambda _: gr.sparse_value_and_grad(wrapped, rows)(PARAMS, BATCH), np.ones(2))
