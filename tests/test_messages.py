"""The names that error messages, docstrings and the manual recommend exist."""

import ast
import functools
import re
from pathlib import Path

import jax
import jax.experimental.serialize_executable  # The manual names it, and JAX does not import it.
import numpy as np
import optax

import gradreduce as gr

ROOT = Path(__file__).parents[1]
OWNERS = {
    **dict.fromkeys(["gr", "gradreduce"], gr),
    **{name: getattr(gr, name) for name in ("bprop", "image_losses", "TrainStep", "Compression")},
    **{"step": gr.TrainStep, "reducer": gr.DistributedGradReducer()},
    **{"jax": jax, "lax": jax.lax, "jnp": jax.numpy, "np": np, "optax": optax},
}
DOTTED = re.compile(rf"(?<![\w./-])({'|'.join(OWNERS)})((?:\.[A-Za-z_]\w*)+)")


def unknown_names(text):
    for owner, path in DOTTED.findall(text):
        try:
            functools.reduce(getattr, path.split(".")[1:], OWNERS[owner])
        except AttributeError:
            yield owner + path


def test_the_names_in_the_packages_strings_exist():
    unknown = [
        (path.name, name)
        for path in (ROOT / "gradreduce").rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Constant) and isinstance(node.value, str) and " " in node.value
        for name in unknown_names(node.value)
    ]
    assert unknown == []


def test_the_names_in_the_manual_exist():
    """Its blocks of code are run elsewhere."""
    unknown = [
        (path.name, name)
        for path in [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]
        for quoted in re.findall("`(.+?)`", re.sub("(?s)```.*?```", "", path.read_text()))
        for name in unknown_names(quoted)
    ]
    assert unknown == []


def test_a_wrong_name_is_seen():
    text = "Use gradreduce.bprop.allreduce, gr.allreduce or step.flash. The step. Then jax.jit."
    assert list(unknown_names(text)) == ["gradreduce.bprop.allreduce", "step.flash"]
