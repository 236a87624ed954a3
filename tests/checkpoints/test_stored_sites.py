"""A checkpoint that commit b9efa53 wrote in the middle of a round and a window still continues.

It was written by running this file with that commit's gradreduce on the path. It stands for what
users hold, so never write it again.
"""

from pathlib import Path

import jax
import numpy as np
import optax
import pytest

if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 8)

from checkpoints import runs
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P
from models import placed
from replicas import assert_close, several_devices

import gradreduce as gr

pytestmark = [several_devices, pytest.mark.slow]
FOLDER = Path(__file__).with_name("sites_b9efa53")
SAVED_AT, LAST = 7, 12  # micro-steps, in rounds of four


def started():
    """Two sites with FSDP in each, the default outer optimizer, and residuals."""
    mesh = Mesh(np.reshape(jax.devices()[:4], (2, 2)), ("site", "chip"))
    options = {"compression": "2bit", "accumulation_steps": 2, "compress_over": "site"}
    step = gr.TrainStep(
        lambda w, x, *, model_state: ((w * x).sum(), model_state + x.max()),
        gr.LocalSteps(optax.sgd(1, momentum=0.5), every=2),
        gr.DistributedGradReducer(mesh.axis_names, **options),
        mesh=mesh,
        loss_scale="dynamic",
    )
    params = placed(np.zeros(runs.SHAPE, np.float32), mesh, P("chip"))
    state = step.init(params, model_state=np.float32(0))
    return runs.Run(state, lambda state, number: step(state, runs.gradients(number))[0])


def test_it_continues_as_the_unbroken_run_did():
    run = started()
    state = runs.advanced(run, gr.restore_checkpoint(FOLDER, run.state), SAVED_AT + 1, LAST)
    with np.load(FOLDER / "last.npz") as expected:
        assert expected[".params"].any() and expected[".round.outer.velocity"].any()
        assert_close(runs.on_host(state), dict(expected))


if __name__ == "__main__":
    run = started()
    state = runs.advanced(run, run.state, 1, SAVED_AT)
    gr.save_checkpoint(FOLDER, state, SAVED_AT)
    state = runs.advanced(run, state, SAVED_AT + 1, LAST)
    np.savez_compressed(FOLDER / "last.npz", **runs.on_host(state))
