import re

import jax
import numpy as np
import optax
import pytest
import sharded_parameters as example
from replicas import mesh_of
from support import digits


def unsharded(params, batches, optimizer):
    @jax.jit
    def step(params, state, images, labels):
        def loss(params):
            log_chances = jax.nn.log_softmax(example.predict(params, images))
            return -log_chances[np.arange(len(labels)), labels].mean()

        updates, state = optimizer.update(jax.grad(loss)(params), state)
        return optax.apply_updates(params, updates), state

    state = optimizer.init(params)
    for batch in batches:
        params, state = step(params, state, *batch)
    return params


@pytest.mark.parametrize(
    "count", [3, *(pytest.param(count, marks=pytest.mark.slow) for count in (1, 8))]
)
@pytest.mark.slow
def test_sharded_training_equals_unsharded(count, monkeypatch):
    # Adam would hide a gradient that is off by the replica count.
    optimizer = optax.sgd(0.1, momentum=0.9)
    monkeypatch.setattr(example, "optimizer", optimizer)
    first, batches = example.init_params(), list(digits.batches(digits.load()[0], 5, size=48))
    state = example.train(first, batches, mesh_of(count))

    for leaf in jax.tree.leaves(state):
        assert leaf.sharding.shard_shape(leaf.shape) == (leaf.size // count,)
    actual = example.reshaped(jax.device_get(state[0]), first)
    expected = unsharded(first, batches, optimizer)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=2e-6), actual, expected)


@pytest.mark.slow
def test_the_example_learns_and_keeps_a_share_on_each_device(capsys):
    example.main([])
    output = capsys.readouterr().out
    before, after = map(float, re.findall(r"([\d.]+)%", output))
    assert before < 25 and after > 95
    own, whole = map(int, re.search(r"keeps (\d+) of the (\d+)", output.replace(",", "")).groups())
    assert own == pytest.approx(whole / jax.device_count(), rel=1e-3)
    before, after = map(float, re.search(r"fell from ([\d.]+) to (\d+\.\d+)", output).groups())
    assert before > 2 and after < 0.2
