"""The Flax and Equinox examples, against the same training on one device without gradreduce."""

import functools
import importlib
import re

import jax
import numpy as np
import optax
import pytest
from frameworks import nnx_or_skip

pytestmark = pytest.mark.slow
both_ways = pytest.mark.parametrize("way", ["with_wrap", "with_train_step"])


def example(name):
    # Not at the top, as collecting tests should not cost the import of three frameworks.
    return importlib.import_module(name)


def some_batches():
    digits = example("support.digits")
    return list(digits.batches(digits.load()[0], steps=5))


def cross_entropy(logits, labels):
    return -jax.nn.log_softmax(logits)[np.arange(len(labels)), labels].mean()


def on_one_device(gradient, params, stats):
    """Takes the replicas' parts in turn, each with its own dropout and its own batch statistics."""
    optimizer, count = optax.sgd(0.1, momentum=0.9), jax.device_count()
    opt_state = optimizer.init(params)
    for i, batch in enumerate(some_batches()):
        key = jax.random.fold_in(jax.random.key(1), i)
        parts = zip(np.split(batch.images, count), np.split(batch.labels, count), strict=True)
        results = [
            gradient(params, stats, images, labels, jax.random.fold_in(key, replica))
            for replica, (images, labels) in enumerate(parts)
        ]
        grads, stats = jax.tree.map(lambda *xs: np.mean(xs, axis=0), *results)
        updates, opt_state = optimizer.update(grads, opt_state)
        params = optax.apply_updates(params, updates)
    return params, stats


def assert_trained_alike(actual, expected, first):
    def check(actual, expected, first):
        np.testing.assert_allclose(actual, expected, atol=2e-6, rtol=1e-5)
        assert np.abs(actual - first).max() > 1e-3

    assert jax.tree.leaves(expected)
    jax.tree.map(check, actual, expected, first)


@both_ways
def test_nnx(way):
    nnx, script = nnx_or_skip(), example("flax_nnx")
    model = script.Classifier(nnx.Rngs(0))
    graphdef, *first = nnx.split(model, nnx.Param, nnx.BatchStat)

    @jax.jit
    def gradient(params, stats, images, labels, key):
        live = nnx.merge(graphdef, params, stats, copy=True)
        grads = nnx.grad(lambda m: cross_entropy(m(images, nnx.Rngs(dropout=key)), labels))(live)
        return grads, nnx.state(live, nnx.BatchStat)

    trained = getattr(script, way)(model, some_batches(), jax.random.key(1))
    actual = nnx.state(trained, nnx.Param, nnx.BatchStat)
    assert_trained_alike(tuple(actual), on_one_device(gradient, *first), tuple(first))


@both_ways
def test_linen(way):
    script = example("flax_linen")
    model = script.Classifier()
    variables = model.init(jax.random.key(0), np.zeros((1, 64), np.float32))

    @jax.jit
    @functools.partial(jax.grad, has_aux=True)
    def gradient(params, stats, images, labels, key):
        given = {"params": params, "batch_stats": stats}
        logits, after = model.apply(given, images, True, rngs={"dropout": key}, mutable=True)
        return cross_entropy(logits, labels), after["batch_stats"]

    trained = getattr(script, way)(variables, some_batches(), jax.random.key(1))
    actual, first = ((tree["params"], tree["batch_stats"]) for tree in (trained, variables))
    assert_trained_alike(actual, on_one_device(gradient, *first), first)


@both_ways
def test_equinox(way):
    eqx, script = example("equinox"), example("equinox_model")
    model = script.Classifier(jax.random.key(0))
    first, rest = eqx.partition(model, eqx.is_array)

    @jax.jit
    @functools.partial(jax.grad, has_aux=True)
    def gradient(params, _, images, labels, key):
        return cross_entropy(eqx.combine(params, rest)(images, key), labels), None

    trained = getattr(script, way)(model, some_batches(), jax.random.key(1))
    actual, carried = eqx.partition(trained, eqx.is_array)
    assert_trained_alike(actual, on_one_device(gradient, first, None)[0], first)
    assert jax.tree.leaves(carried) == [jax.nn.gelu, 0.2, False]


@pytest.mark.parametrize("name", ["flax_nnx", "flax_linen", "equinox_model"])
def test_the_example_learns(name, capsys):
    if name == "flax_nnx":
        nnx_or_skip()
    example(name).main([])
    output = capsys.readouterr().out
    accuracies = dict(re.findall(r"(\S+): ([\d.]+)% of held-out", output))
    assert set(accuracies) == {"TrainStep", "reducer.wrap"}, output
    assert min(map(float, accuracies.values())) > 95
