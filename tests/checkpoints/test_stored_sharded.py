"""Sharded checkpoints that commit 8eb8abd wrote in the middle of a window still continue.

They were written by running this file with that commit's gradreduce on the path. They stand for
what users hold, so never write them again.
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
from replicas import assert_same_bits, several_devices

import gradreduce as gr

pytestmark = [several_devices, pytest.mark.slow]
FOLDER = Path(__file__).with_name("sharded_8eb8abd")
# The last two are now stored in other shards than they were then.
LAYOUTS = {
    "fsdp": (P(("host", "chip"), "model"), False, None),
    "partly_split": (P("chip"), True, None),
    "two_levels": (P(None, "model"), True, "host"),
}


def started(name):
    spec, shard_optimizer, slow = LAYOUTS[name]
    mesh = Mesh(np.reshape(jax.devices(), (2, 2, 2)), ("host", "chip", "model"))
    options = {"compression": "2bit", "accumulation_steps": 2, "compress_over": slow}
    step = gr.TrainStep(
        lambda w, x: (w * x).sum(),
        optax.sgd(1, momentum=0.5),
        gr.DistributedGradReducer(("host", "chip"), **options),
        mesh=mesh,
        shard_optimizer=shard_optimizer,
    )
    state = step.init(placed(np.zeros(runs.SHAPE, np.float32), mesh, spec))
    return runs.Run(state, lambda state, number: step(state, 2 * runs.gradients(number))[0])


def by_host(leaves):
    """With two levels, which of a host's chips holds a part of its residual follows the shards."""
    return {
        path: x.reshape(2, 2, -1).sum(1) if "residual" in path else x for path, x in leaves.items()
    }


@pytest.mark.parametrize("name", LAYOUTS)
def test_it_continues_to_the_same_bits(name):
    run = started(name)
    state = gr.restore_checkpoint(FOLDER / name, run.state)
    state = runs.advanced(run, state, runs.SAVED_AT + 1, runs.LAST)
    with np.load(FOLDER / name / "last.npz") as expected:
        assert expected[".params"].any()
        assert_same_bits(by_host(runs.on_host(state)), by_host(expected))


if __name__ == "__main__":
    for name in LAYOUTS:
        run = started(name)
        state = runs.advanced(run, run.state, 1, runs.SAVED_AT)
        gr.save_checkpoint(FOLDER / name, state, runs.SAVED_AT)
        state = runs.advanced(run, state, runs.SAVED_AT + 1, runs.LAST)
        np.savez_compressed(FOLDER / name / "last.npz", **runs.on_host(state))
