"""Local steps in two real processes, against their definition in plain optax."""

import runpy
import sys
from pathlib import Path

import jobs
import numpy as np
import pytest
from reference.local_steps import Sites
from replicas import assert_close, mesh_of, several_devices

import gradreduce as gr

SCRIPT = Path(__file__).with_name("scripts") / "two_sites.py"


@pytest.mark.slow
@several_devices
@pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's TCP counters")
@pytest.mark.parametrize(("layout", "devices"), [("no mesh", 1), ("two levels", 2), ("tensor", 2)])
def test_sites_train_at_their_own_pace_and_exchange_once_a_round(layout, devices, tmp_path):
    job = jobs.run(SCRIPT, 2, devices, args=[tmp_path, layout])
    assert job.status == 0, job
    script = runpy.run_path(SCRIPT)
    adam, outer, every, steps, first = map(script.get, ["ADAM", "OUTER", "EVERY", "STEPS", "FIRST"])
    expected = Sites(script["loss"], adam, outer, every, first, 2)
    for number in range(steps):
        batches = [script["batch"](number, site) for site in range(2)]
        expected.step([x if np.isfinite(x).all() else None for x in batches])

    for rank, skipped in enumerate([[], [5]]):
        found = job.json(rank)
        assert_close(np.array(found["losses"]), np.array(expected.losses)[:, rank], rtol=1e-4)
        assert (found["skipped"], found["count"]) == (skipped, steps - len(skipped))
    assert_close(gr.restore_params(tmp_path / "run"), expected.shared, atol=2e-5)
    step = gr.TrainStep(script["loss"], gr.LocalSteps(adam, every, outer=outer), mesh=mesh_of(3))
    state = step.flush(gr.restore_checkpoint(tmp_path / "run", step.init(first)))
    expected.end_round()
    assert_close(step.params(state), expected.shared, atol=2e-5)

    # In this round rank 0 is ahead, so what it receives early is not the start of the exchange.
    received = job.json(0)["received"][every : 2 * every]
    assert received[-1] >= first.nbytes
    if devices == 1:  # Gloo also uses sockets between the devices of one process.
        assert np.count_nonzero(received[:-1]) <= 8 and sum(received[:-1]) < 2000  # heartbeats
        assert received[-1] < 1.05 * first.nbytes
