"""A JAX release that moves a private name breaks only the feature that needs it."""

import ast
from pathlib import Path

import jax
import numpy as np
import optax
import pytest
from jax._src import distributed
from jax._src.interpreters import partial_eval

import gradreduce as gr
from gradreduce.core import jax_private


def test_no_module_imports_private_jax_by_an_import_statement():
    imported = set()
    for path in Path(gr.__file__).parent.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import | ast.ImportFrom):
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                imported |= {prefix + alias.name for alias in node.names}
    assert "jax.numpy" in imported
    assert [name for name in imported if name.startswith("jax") and "._" in name] == []


def test_a_missing_name_is_reported_with_its_feature(monkeypatch):
    monkeypatch.delattr(distributed, "global_state")
    with pytest.raises(ImportError, match=r"several processes needs.*global_state.*earlier JAX"):
        jax_private.coordinator_address()


def test_training_goes_on_where_the_backward_order_cannot_be_read(monkeypatch):
    def imported(module, name, feature):
        return real(module, "moved" if module == partial_eval.__name__ else name, feature)

    real = jax_private._imported
    monkeypatch.setattr(jax_private, "_imported", imported)
    reducer = gr.DistributedGradReducer(bucket_bytes=0)
    step = gr.TrainStep(lambda w, x: (w[0] + 2 * w[1]) * x.mean(), optax.sgd(1), reducer)
    with pytest.warns(UserWarning, match="JAX .* does not have"):
        state, _ = step(step.init([0.0, 0.0]), np.ones(jax.device_count()))
    assert step.params(state) == [-1, -2]
