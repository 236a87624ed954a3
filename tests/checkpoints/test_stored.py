"""Checkpoints that earlier code wrote open whole, and their runs go on."""

from pathlib import Path

import numpy as np
import pytest
from checkpoints import runs
from replicas import assert_close, assert_same_bits, several_devices

import gradreduce as gr

pytestmark = several_devices

RELEASED = Path(__file__).with_name("release_0_1")
# How these round is theirs to choose. What they must keep is the sum of sent and unsent.
ROUNDED = "auto", "int8", "1bit", "topk", "powersgd", "user"


def by_path(leaves):
    """NNX ends a Variable's path in `.value`, which a reducer's keys may or may not keep."""
    return {path.replace(".value", ""): x for path, x in leaves.items()}


def recorded(name, moment):
    with np.load(RELEASED / name / f"{moment}.npz") as arrays:
        return by_path(arrays)


def exact(leaves):
    return {path: x for path, x in leaves.items() if not any(name in path for name in ROUNDED)}


def assert_nothing_is_lost(state, gradient):
    """Under SGD at rate 1, a parameter is minus all that was sent."""
    for name, sent in state.params.items():
        unsent = np.asarray(state.opt_state.reducer.compressor[f"['{name}']"]["residual"])
        assert_close(unsent.mean(0) - np.asarray(sent)[0], gradient, atol=1e-5)


@pytest.mark.parametrize("name", runs.RUNS)
def test_a_stored_run_opens_whole_and_continues(name):
    run = runs.RUNS[name]()
    state = gr.restore_checkpoint(RELEASED / name, run.state)
    assert_same_bits(by_path(runs.on_host(state)), recorded(name, "saved"))
    state = runs.advanced(run, state, runs.SAVED_AT + 1, runs.LAST)
    assert_same_bits(exact(by_path(runs.on_host(state))), exact(recorded(name, "last")))
    if name == "compressors":
        given = sum(runs.gradients(number).mean(0) for number in range(1, runs.LAST + 1))
        assert_nothing_is_lost(state, given / 2)


def test_a_stored_run_keeps_every_residual_on_fewer_replicas():
    saved = recorded("compressors", "saved")
    state = gr.restore_checkpoint(RELEASED / "compressors", runs.compressors(replicas=2).state)
    assert_nothing_is_lost(state, (runs.gradients(1) + runs.gradients(2)).mean(0) / 2)
    for path, x in by_path(runs.on_host(state)).items():
        assert_close(x, np.stack([saved[path].mean(0)] * 2))


def test_a_stored_weighted_window_keeps_its_totals_on_fewer_replicas():
    state = gr.restore_checkpoint(RELEASED / "weighted", runs.weighted(replicas=2).state)
    window, counts = state.opt_state.reducer, np.float32([0, 1, 3, 4])
    assert np.asarray(window.weight).tolist() == [4, 4]
    assert_close(np.sum(window.accumulated["['w']"], 0), counts @ (4 * runs.gradients(3, (8,))))
