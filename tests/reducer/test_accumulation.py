import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P
from replicas import (
    MODES,
    agreed,
    assert_close,
    cases,
    mesh_of,
    normal,
    run,
    run_steps,
    several_devices,
    traced_collectives,
)

import gradreduce as gr

Reducer = gr.DistributedGradReducer


def table_at(rows, step):
    return jax.tree.map(lambda x: x[step], rows).to_dense()


@pytest.mark.parametrize(
    ("mode", "kind"),
    cases(
        *((mode, "weighted") for mode in MODES[1:]),
        ("pmap", "mean"),
        ("checked", "mean"),
        ("vmap", "sum"),
        quick=[("checked", "weighted")],
    ),
)
def test_a_window_equals_one_large_batch(mode, kind):
    dense, values = normal(0, 3, 6, 5), normal(1, 3, 6, 2, 4)
    indices = np.random.default_rng(0).integers(0, 7, (3, 6, 2))
    weights = np.random.default_rng(1).integers(1, 5, (3, 6)) if kind == "weighted" else None
    grads = {"dense": dense, "rows": gr.RowTensor(indices, values, (7, 4)), "local": dense}
    reducer = Reducer(
        accumulation_steps=3,
        mean=kind != "sum",
        allreduce_filter=lambda path, _: "local" not in path,
    )
    reduced, _, boundaries = run_steps(reducer, grads, weights, mode)
    assert agreed(boundaries).tolist() == [False, False, True] * 2
    local = reduced.pop("local")
    reduced = agreed(reduced)
    for step in range(6):
        share = np.zeros((3, 6))
        if step % 3 == 2:
            window = np.s_[:, step - 2 : step + 1]
            share[window] = 1 if weights is None else weights[window]
        own = share if kind == "sum" else share / np.maximum(share.sum(1, keepdims=True), 1)
        share = share if kind == "sum" else share / max(share.sum(), 1)
        table = np.zeros((7, 4))
        np.add.at(table, indices, values * share[..., None, None])
        assert_close(reduced["dense"][step], np.einsum("rs,rsx->x", share, dense))
        assert_close(local[:, step], np.einsum("rs,rsx->rx", own, dense))
        assert_close(table_at(reduced["rows"], step), table)


def test_buffers_are_wide_and_integers_truncate_once():
    grads = {"half": jnp.array([[256, 1, 1, 2]] * 2, jnp.bfloat16), "n": np.int8([[100] * 4] * 2)}
    grads["n"][0, 0] = 99
    reduced = agreed(run_steps(Reducer(accumulation_steps=4), grads)[0])
    assert (reduced["half"][3], reduced["half"].dtype) == (65, jnp.bfloat16)
    assert (reduced["n"][3], reduced["n"].dtype) == (99, np.int8)


def test_a_nan_spoils_only_its_own_window():
    grads = np.float32([[np.nan, 1, 1, 1], [1, 1, 1, 1]])
    reduced = agreed(run_steps(Reducer(accumulation_steps=2), grads)[0])
    np.testing.assert_array_equal(reduced, [0, np.nan, 0, 1])


@pytest.mark.parametrize("compression", ["none", "fp16", "2bit", "powersgd"])
def test_early_micro_steps_do_not_communicate(compression):
    reducer = Reducer(accumulation_steps=4, compression=compression)
    grads = [jnp.ones((40, 40)), gr.RowTensor([1], jnp.ones((1, 4)), (9, 4))]
    jaxpr = jax.make_jaxpr(reducer.update, axis_env=[("data", 4)])(grads, reducer.init(grads))
    assert {branches for _, _, branches in traced_collectives(jaxpr)} == {(1,)}


@several_devices
def test_state_passes_through_shard_map_with_its_leading_axis():
    reducer = Reducer(accumulation_steps=2, compression="2bit")

    @jax.jit
    @jax.shard_map(mesh=mesh_of(2), in_specs=P("data"), out_specs=(P(), P(), P("data")))
    def step(grads, state):
        reduced, state = reducer.update(grads[0], state)
        return reduced, reducer.is_boundary(state), state

    state = gr.replicate(reducer.init(jnp.zeros(())), jax.devices()[:2])
    assert not reducer.is_boundary(state)
    seen = []
    for _ in range(4):
        reduced, is_boundary, state = step(np.float32([0.75, 0.25]), state)
        seen.append((float(reduced), bool(is_boundary)))
    assert seen == [(0, False), (0.25, True), (0, False), (0.5, True)]


@pytest.mark.parametrize("mode", cases("checked", "vmap", quick=["checked"]))
def test_warm_up_counts_windows_and_leaves_no_residual(mode):
    reducer = Reducer(compression="2bit", warmup_steps=2, accumulation_steps=2)
    reduced, _, _ = run_steps(reducer, np.full((2, 8), 0.375, np.float32), mode=mode)
    assert agreed(reduced)[1::2].tolist() == [0.375, 0.375, 0, 0.5]


def test_compressors_can_be_chosen_by_path():
    reducer = Reducer(compression=lambda path, leaf: "none" if "bias" in path else "2bit")
    grads = np.full((2, 1), 0.75, np.float32)
    reduced, states, _ = run_steps(reducer, {"bias": grads, "kernel": grads})
    assert_close(agreed(reduced), {"bias": np.array([0.75]), "kernel": np.array([0.5])})
    assert list(states.compressor) == ["['kernel']"]


@pytest.mark.parametrize("mode", MODES)
def test_init_may_see_the_integer_behind_a_float0_gradient(mode):
    reducer, params = Reducer(accumulation_steps=2), {"w": 1.0, "count": np.int32(1)}

    def window(xs):
        def step(state, x):
            grads = {"w": x, "count": np.zeros((), jax.dtypes.float0)}
            reduced, state = reducer.update(grads, state)
            return state, reduced["w"]

        return jax.lax.scan(step, reducer.init(params), xs)[1]

    assert agreed(run(window, np.float32([[1, 3], [5, 7]]), mode=mode)).tolist() == [0, 4]
