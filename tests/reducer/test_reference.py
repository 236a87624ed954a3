"""Outputs recorded from MindSpore's reducer and MXNet's 2-bit kvstore."""

import json
from pathlib import Path

import jax
import numpy as np
import pytest
from replicas import MODES, agreed, run, run_steps

import gradreduce as gr

REFERENCE = Path(__file__).parents[1] / "reference"


def cases(name, quick=None):
    listed = json.loads((REFERENCE / f"{name}.json").read_text())["cases"]
    return [
        pytest.param(
            case,
            MODES[index % len(MODES)],
            id=case["name"],
            marks=() if quick is None or case["name"] in quick else pytest.mark.slow,
        )
        for index, case in enumerate(listed)
    ]


@pytest.mark.parametrize(("case", "mode"), cases("mindspore_reducer"))
def test_mindspore(case, mode):
    arrays = np.load(REFERENCE / "mindspore_reducer.npz")
    grads = tuple(arrays[f"{case['name']}/in{j}"] for j in range(len(case["dtypes"])))
    options = {"mean": False, **case["kwargs"]}
    reducer = gr.DistributedGradReducer(allreduce_filter=case["allreduce_filter"], **options)
    with jax.enable_x64("float64" in case["dtypes"]):
        reduced = run(reducer, grads, mode=mode)
    for j, (got, dtype) in enumerate(zip(reduced, case["dtypes"], strict=True)):
        want = arrays[f"{case['name']}/out{j}"]
        assert got.dtype == dtype
        np.testing.assert_allclose(got, want, rtol=1e-6, atol=1 if dtype == "int32" else 2e-7)


@pytest.mark.parametrize(("case", "mode"), cases("mxnet_2bit", quick=["len100"]))
def test_mxnet(case, mode):
    arrays = np.load(REFERENCE / "mxnet_2bit.npz")
    grads, pulled, residuals, decoded = (
        arrays[f"{case['name']}/{part}"] for part in ("grads", "pulled", "residual", "decoded")
    )
    reducer = gr.DistributedGradReducer(mean=False, compression=case["params"])
    reduced, states, _ = run_steps(reducer, grads.swapaxes(0, 1), mode=mode)
    np.testing.assert_allclose(agreed(reduced), pulled, rtol=1e-6, atol=1e-6 * case["threshold"])
    np.testing.assert_array_equal(states.compressor[""]["residual"].swapaxes(0, 1), residuals)

    compressor = gr.compression.TwoBit(case["threshold"])

    def step(residual, grad):
        packed, residual = compressor.quantize(grad, residual)
        assert packed.shape == (-(-grad.size // 16),)
        return residual, (compressor.dequantize(packed, grad.shape), residual)

    _, (sent, left) = jax.lax.scan(step, np.zeros_like(grads[0, 0]), grads[:, 0])
    np.testing.assert_array_equal(sent, decoded[:, 0])
    np.testing.assert_array_equal(left, residuals[:, 0])
