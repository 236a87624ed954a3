"""Two processes on the platform under test: NCCL on one GPU that they share, or Gloo on a CPU."""

import os
import sys
from pathlib import Path

import jax
import jobs
import pytest

from gradreduce.compression._registry import BY_NAME

# Over four steps with error feedback. Top-k has sent a twenty-fifth of the values by then.
MOST_ERROR = {"none": 1e-6, "rows": 1e-5, "fp16": 1e-3, "bf16": 1e-2, "int8": 1e-2, "int4": 0.1}


@pytest.mark.slow
@pytest.mark.accelerator
def test_both_ranks_get_the_same_bits_and_the_right_mean():
    platform = jax.devices()[0].platform
    if platform == "tpu":
        pytest.skip("Processes cannot share a TPU.")
    settings = {"JAX_PLATFORMS": os.environ.get("JAX_PLATFORMS") or "cpu", "JAX_NUM_CPU_DEVICES": 1}
    if platform == "gpu":
        settings |= {"JAX_LOCAL_DEVICE_IDS": 0, "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    command = [*jobs.LAUNCHER, "-np", 2, sys.executable, Path(__file__).with_name("two_ranks.py")]
    # Other tests run every compressor over Gloo.
    names = ["none", "int4", "topk"] if platform == "cpu" else list(BY_NAME)
    with jobs.Process([*command, *names], settings) as process:
        result = process.wait()
    assert result.status == 0, result
    found = result.json(0)
    assert found == result.json(1)
    assert found.pop("platforms") == [platform] * 2
    assert list(found) == [*names, "rows"]
    assert found.pop("topk")["error"] < 1
    for name, outcome in found.items():
        assert outcome["error"] < MOST_ERROR.get(name, 0.5), (name, outcome)
