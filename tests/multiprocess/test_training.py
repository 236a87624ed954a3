"""Real processes over Gloo, against one process with as many devices."""

import json
import sys
from pathlib import Path

import jobs
import numpy as np
import pytest

SCRIPTS = Path(__file__).with_name("scripts")
COMPRESSED = ["fp16", "bf16", "int8", "2bit", "1bit", "topk", "powersgd"]
slow = pytest.mark.slow


def alone(script, devices, *args):
    command = [sys.executable, SCRIPTS / script, *args]
    with jobs.Process(command, {"JAX_NUM_CPU_DEVICES": devices}) as process:
        result = process.wait()
    assert result.status == 0, result
    return json.loads(result.stdout)


def agreed_by(processes, result):
    assert result.status == 0, result
    assert all(result.json(rank) == result.json(0) for rank in range(processes))
    return result.json(0)


@pytest.mark.parametrize(
    ("processes", "devices", "names"),
    [
        (2, 1, ["none"]),
        pytest.param(2, 1, COMPRESSED, marks=slow),
        pytest.param(3, 1, ["none", "fp16", "2bit", "1bit"], marks=slow),
        pytest.param(2, 2, ["none", "int8", "2bit", "topk"], marks=slow),
    ],
)
def test_training_equals_one_process(processes, devices, names):
    found = agreed_by(processes, jobs.run(SCRIPTS / "train.py", processes, devices, args=names))
    for name, expected in alone("train.py", processes * devices, *names).items():
        for key, value in expected.items():
            np.testing.assert_allclose(found[name][key], value, atol=2e-5, err_msg=f"{name} {key}")


@slow
@pytest.mark.parametrize(
    ("fault", "devices", "layout"), [("training", 2, "pmap"), ("saving", 1, "mesh")]
)
def test_a_killed_job_resumes_to_the_same_parameters(fault, devices, layout, tmp_path):
    def run(fault):
        settings = {"args": [tmp_path / fault, fault, layout], "options": ["--max-restarts", 1]}
        return agreed_by(2, jobs.run(SCRIPTS / "resumable.py", 2, devices, **settings))

    assert run(fault) == {**run("none"), "start": 3}
    assert alone("resumable.py", 4, tmp_path / fault, "none", "pmap")["start"] == 6


@slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's TCP counters")
@pytest.mark.parametrize("processes", [2, 4])
def test_traffic_is_what_the_kernel_counts(processes):
    ratios = agreed_by(processes, jobs.run(SCRIPTS / "traffic.py", processes))
    assert ratios == pytest.approx(dict.fromkeys(["none", *COMPRESSED, "rows"], 1), abs=0.1)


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
