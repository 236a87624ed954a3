"""Real processes over Gloo, against one process with as many devices."""

import runpy
import sys
from pathlib import Path

import jobs
import numpy as np
import pytest
from replicas import mesh_of, several_devices

import gradreduce as gr

SCRIPTS = Path(__file__).with_name("scripts")
slow = pytest.mark.slow


def agreed_by(processes, result):
    assert result.status == 0, result
    assert all(result.json(rank) == result.json(0) for rank in range(processes))
    return result.json(0)


@several_devices
@pytest.mark.parametrize(
    ("processes", "devices", "layout", "names"),
    [
        (2, 2, "pmap", ["none"]),
        pytest.param(2, 1, "mesh", ["fp16", "int8", "1bit", "topk", "powersgd"], marks=slow),
        pytest.param(3, 1, "pmap", ["bf16", "int4", "2bit"], marks=slow),
    ],
)
@pytest.mark.slow
def test_training_equals_one_process(processes, devices, layout, names):
    job = jobs.run(SCRIPTS / "train.py", processes, devices, args=[layout, *names])
    found = agreed_by(processes, job)
    trained = runpy.run_path(SCRIPTS / "train.py")["trained"]
    for key, value in trained(names, mesh_of(processes * devices)).items():
        np.testing.assert_allclose(found[key], value, atol=2e-5, err_msg=key)


@slow
@several_devices
@pytest.mark.parametrize(
    ("fault", "devices", "layout"), [("training", 2, "pmap"), ("saving", 1, "mesh")]
)
def test_a_killed_job_resumes_to_the_same_parameters(fault, devices, layout, tmp_path):
    settings = {"args": [tmp_path, fault, layout], "options": ["--max-restarts", 1]}
    found = agreed_by(2, jobs.run(SCRIPTS / "resumable.py", 2, devices, **settings))
    assert (found["start"], found["resumed"]) == (3, found["unbroken"])
    step, like = runpy.run_path(SCRIPTS / "resumable.py")["started"](None)
    resized = gr.restore_checkpoint(tmp_path, like)
    assert gr.latest_checkpoint(tmp_path) == 6 and step.params(resized).tolist() == found["saved"]


@slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's TCP counters")
@pytest.mark.parametrize(
    ("processes", "names"),
    [
        (2, ["fp16", "int8", "int2", "1bit", "topk", "powersgd"]),
        (3, ["none", "bf16", "int4", "2bit", "rows"]),
    ],
)
def test_traffic_is_what_the_kernel_counts(processes, names):
    ratios = agreed_by(processes, jobs.run(SCRIPTS / "traffic.py", processes, args=names))
    assert ratios == pytest.approx(dict.fromkeys(names, 1), abs=0.1)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's TCP counters")
def test_a_steps_traffic_is_what_the_kernel_counts():
    found = agreed_by(2, jobs.run(SCRIPTS / "step_traffic.py"))
    assert found["ratios"] == pytest.approx(dict.fromkeys(found["ratios"], 1), abs=0.1)
    # Gradients of 1 and 3 are both sent as 0.5. Each rank's local leaf meets its own example.
    assert (found["error"], found["value"]) == pytest.approx((0.75, 2 * (1 * 1 + 3 * 3) / 2))
    assert "different values for params[0]" in found["refusal"]


DISAGREEMENTS = """
import json, numpy as np, optax, gradreduce as gr
gr.init()

def message(params=None, batch=np.ones(2), **options):
    params = {"w": np.ones((2, 3), "f"), **(params or {})}
    reducer = gr.DistributedGradReducer(**options)
    step = gr.TrainStep(lambda p, x: p["w"].sum() * x.sum(), optax.sgd(1), reducer)
    try:
        step(step.init(params), batch)
    except ValueError as error:
        return str(error)

cases = {
    "shape": {"params": {"w": np.ones((3, 2), "f")}},
    "dtype": {"params": {"w": np.ones((2, 3), np.float16)}},
    "tree": {"params": {"extra": np.ones(1, "f")}},
    "compression": {"compression": "fp16"},
    "filter": {"allreduce_filter": False},
    "mean": {"mean": False},
    "batch": {"batch": np.ones(4)},
    "nothing": {},
}
print(json.dumps({name: message(**case if gr.rank() else {}) for name, case in cases.items()}))
"""


@slow
def test_disagreements_name_the_rank_and_the_leaf():
    messages = agreed_by(2, jobs.run(DISAGREEMENTS))
    assert messages.pop("nothing") is None
    expected = {
        "shape": "params['w']: rank 1 has float32[3, 2] and rank 0 has float32[2, 3]",
        "dtype": "params['w']: rank 1 has float16[2, 3]",
        "tree": "params['extra']: rank 1 has float32[1] and rank 0 has nothing",
        "compression": "params['w']: rank 1 has Compression.fp16",
        "filter": "params['w']: rank 1 has local",
        "mean": "the reducer's mean: rank 1 has False",
        "batch": "batch: rank 1 has float32[4]",
    }
    for name, text in expected.items():
        assert text in messages[name]
