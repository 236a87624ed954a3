import jax
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P
from replicas import assert_close, normal, several_devices

import gradreduce as gr

pytestmark = several_devices


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"accumulation_steps": 2},
        pytest.param({"compression": "2bit"}, marks=pytest.mark.slow),
        *(
            pytest.param(
                {"compression": name, "accumulation_steps": 2, "warmup_steps": 1},
                marks=pytest.mark.slow,
            )
            for name in ("fp16", "int8", "1bit", "topk", "powersgd")
        ),
    ],
    ids=str,
)
def test_leaves_may_be_sharded_over_an_explicit_axis(options):
    reducer = gr.DistributedGradReducer(**options)
    grads = {"a": normal(0, 4 * 32, 64), "b": normal(1, 4 * 32, 64)}

    def reduce(grads):
        def step(state, _):
            return reducer.update(grads, state)[::-1]

        steps = reducer.accumulation_steps * (1 + reducer.warmup_steps)
        reduced = jax.lax.scan(step, reducer.init(grads), length=steps)[1]
        return jax.tree.map(lambda x: x[-1], reduced)

    stacked = jax.tree.map(lambda x: x.reshape(4, 32, 64), grads)
    expected = jax.jit(jax.vmap(reduce, axis_name="data"))(stacked)
    with jax.set_mesh(jax.make_mesh((4, 2), ("data", "model"))):
        mapped = jax.shard_map(reduce, in_specs=P("data"), out_specs=P(), axis_names={"data"})
        reduced = jax.jit(mapped)(jax.device_put(grads, P("data", "model")))
    assert reduced["a"].sharding.spec == P(None, "model")
    assert_close(reduced, jax.tree.map(lambda x: np.asarray(x)[0], expected), atol=2e-3)


def test_sharded_rows_come_back_whole():
    def reduce(values):
        ids = jax.lax.axis_index("data")[None]
        return gr.DistributedGradReducer()(gr.RowTensor(ids, values, (4, 2))).to_dense()

    values = normal(0, 4, 2)
    with jax.set_mesh(jax.make_mesh((4, 2), ("data", "model"))):
        mapped = jax.shard_map(reduce, in_specs=P("data"), out_specs=P(), axis_names={"data"})
        assert_close(jax.jit(mapped)(jax.device_put(values, P("data", "model"))), values / 4)
