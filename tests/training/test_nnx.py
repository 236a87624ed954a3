import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from frameworks import nnx_or_skip
from models import grid_of
from replicas import agreed, assert_close, normal, several_devices

import gradreduce as gr

pytestmark = several_devices
nnx = nnx_or_skip()


def test_dropout_differs_by_replica_and_step_and_replica_0_is_as_on_one_device():
    layer = nnx.Dropout(0.5, rngs=nnx.Rngs(0))
    graphdef, rest = nnx.split(layer)

    def loss(w, x, model_state):
        layer = nnx.merge(graphdef, model_state, copy=True)
        mask = layer(jnp.ones(64))
        return w * x.sum(), nnx.state(layer), mask

    step = gr.TrainStep(loss, optax.sgd(1), has_aux=True)
    state, masks = step.init(0.0, model_state=rest), []
    for _ in range(2):
        state, metrics = step(state, np.ones(8))
        masks += np.asarray(metrics.aux).tolist()
    assert len(set(map(tuple, masks))) == 16
    assert masks[::8] == [layer(jnp.ones(64)).tolist() for _ in range(2)]
    agreed(jax.random.key_data(state.model_state["rngs"]["key"].get_value()))


@pytest.mark.parametrize("read", [lambda variable: variable, lambda variable: variable[...]])
def test_an_embed_layer_gets_a_sparse_gradient(read):
    graphdef, params = nnx.split(nnx.Embed(5, 2, rngs=nnx.Rngs(0)))

    def loss(params, ids):
        return gr.embedding_lookup(read(nnx.merge(graphdef, params).embedding), ids).sum()

    step = gr.TrainStep(loss, gr.rowwise_sgd(1), rows=lambda ids: {"embedding": ids})
    state, _ = step(step.init(params), np.full(8, 3))
    assert_close(step.params(state)["embedding"][...], params["embedding"][...].at[3].add(-1))


class Net(nnx.Module):
    def __init__(self):
        self.linear = nnx.Linear(4, 6, rngs=nnx.Rngs(0))
        self.norm = nnx.BatchNorm(6, momentum=0.5, axis_name="data", rngs=nnx.Rngs(0))
        self.dropout = nnx.Dropout(0.5, rngs=nnx.Rngs(0))

    def __call__(self, x):
        return jnp.sin(self.norm(self.linear(x))).mean(), self.dropout(jnp.ones(64))


@pytest.mark.slow
def test_value_and_grad_takes_a_live_module_and_keeps_its_changes():
    x, alone, model = normal(0, 8, 4), Net(), Net()
    alone.norm.axis_name = None
    expected = nnx.jit(nnx.value_and_grad(Net.__call__, has_aux=True))(alone, x)
    grad_fn = gr.value_and_grad(Net.__call__, gr.DistributedGradReducer(), has_aux=True)
    with jax.set_mesh(grid_of((4, 2))):
        (loss, masks), grads = nnx.jit(lambda model, x: grad_fn(model, x))(model, x)
    assert_close((loss, grads), (expected[0][0], expected[1]))
    assert_close(*(nnx.state(net, (nnx.BatchStat, nnx.RngCount)) for net in (model, alone)))
    assert len({tuple(mask) for mask in np.asarray(masks)}) == 4


@pytest.mark.slow
def test_a_shared_module_may_be_read_but_not_changed():
    step = gr.TrainStep(lambda w, x, teacher: w * teacher(x)[0], optax.sgd(1))
    teacher, x = Net(), normal(0, 8, 4)
    with pytest.raises(TypeError, match=r"shared\[0\] was changed"):
        step(step.init(0.0), x, teacher)
    teacher.eval()
    assert_close(step.params(step(step.init(0.0), x, teacher)[0]), -teacher(x)[0])
