"""Values and gradients recorded from scikit-image, pytorch-msssim, TensorFlow and MindSpore."""

import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from gradreduce.image_losses import MSSSIM, PSNR, SSIM

REFERENCE = Path(__file__).parents[1] / "reference"
CASES = json.loads((REFERENCE / "image_metrics.json").read_text())["cases"]
ARRAYS = np.load(REFERENCE / "image_metrics.npz")
CELLS = {"psnr": PSNR, "ssim": SSIM, "msssim": MSSSIM}


def images(case):
    return [
        jnp.asarray((ARRAYS[case[key]] / case["div"] + case["add"]).astype(case["dtype"]))
        for key in ("img1", "img2")
    ]


def parameter(case):
    # A pyramid takes seconds to compile for each dtype and each set of options.
    own_program = case["dtype"] != "float32" or set(case["kwargs"]) - {"max_val"}
    slow = case["metric"] == "msssim" and own_program
    return pytest.param(case, id=case["name"], marks=[pytest.mark.slow] if slow else [])


@pytest.mark.parametrize("case", [parameter(case) for case in CASES])
def test_value(case):
    got = CELLS[case["metric"]](**case["kwargs"])(*images(case))
    assert got.dtype == jnp.float32
    np.testing.assert_allclose(got, np.array(case["want"], float), rtol=0, atol=case["atol"])


@pytest.mark.parametrize(
    "case", [case for case in CASES if "grad" in case], ids=lambda case: case["name"]
)
def test_gradient(case):
    cell = CELLS[case["metric"]](**case["kwargs"])
    got = jax.jit(jax.grad(lambda x, y: cell(x, y).sum()))(*images(case))
    want = ARRAYS[case["grad"]]
    np.testing.assert_allclose(got, want, rtol=0, atol=max(1e-3 * np.abs(want).max(), 1e-6))
