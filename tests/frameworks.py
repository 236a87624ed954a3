"""Imports Flax NNX, which uses private JAX API and so may lag behind the newest JAX."""

import importlib
import importlib.metadata

import jax
import pytest


def nnx_or_skip():
    """`flax.nnx`, or a skip that says why it is missing. CI requires it on the oldest JAX."""
    try:
        return importlib.import_module("flax.nnx")
    except ImportError as error:
        if not (error.name or "").startswith("jax"):
            raise
        flax = importlib.metadata.version("flax")
        reason = f"flax.nnx of Flax {flax} does not import on JAX {jax.__version__}"
    pytest.skip(reason, allow_module_level=True)
