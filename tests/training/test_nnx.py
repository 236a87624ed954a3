import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from replicas import agreed, assert_close

import gradreduce as gr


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
