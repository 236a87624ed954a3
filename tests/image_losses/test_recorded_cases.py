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
    # Each shape, dtype and set of options compiles a program. The quick ones share a few.
    is_common = case["dtype"] == "float32" and not set(case["kwargs"]) - {"max_val"}
    if case["metric"] == "msssim":
        is_common &= case["img1"] == "rgb_odd"
    marks = [] if is_common or case["metric"] == "psnr" else [pytest.mark.slow]
    return pytest.param(case, id=case["name"], marks=marks)


@pytest.mark.parametrize("case", [parameter(case) for case in CASES])
def test_value(case):
    got = CELLS[case["metric"]](**case["kwargs"])(*images(case))
    assert got.dtype == jnp.float32
    np.testing.assert_allclose(got, np.array(case["want"], float), rtol=0, atol=case["atol"])


@pytest.mark.slow
def test_odd_sides_give_tensorflows_recorded_scores():
    cases = [case for case in CASES if case["name"].startswith("msssim_rgb_odd")]
    got = [MSSSIM(convention="tensorflow")(*images(case)) for case in cases]
    want = [case["peers"]["tf"] for case in cases]
    np.testing.assert_allclose(got, want, rtol=0, atol=1e-5)  # TensorFlow works in float32.
    assert np.abs(np.subtract(want, [case["want"] for case in cases])).max() > 1e-4


@pytest.mark.parametrize("case", [parameter(case) for case in CASES if "grad" in case])
def test_gradient(case):
    cell = CELLS[case["metric"]](**case["kwargs"])
    got = jax.jit(jax.grad(lambda x, y: cell(x, y).sum()))(*images(case))
    want = ARRAYS[case["grad"]]
    np.testing.assert_allclose(got, want, rtol=0, atol=max(1e-3 * np.abs(want).max(), 1e-6))
