"""Checkpoints that earlier code wrote open whole, and their runs go on."""

import hashlib
import json
import zlib
from pathlib import Path

import numpy as np
import pytest
from checkpoints import runs
from replicas import assert_close, assert_same_bits, several_devices

import gradreduce as gr

pytestmark = several_devices
slow = pytest.mark.slow

RELEASED = Path(__file__).with_name("release_0_1")
VERSION_2 = Path(__file__).with_name("version_2")
# How these round is theirs to choose. What they must keep is the sum of sent and unsent.
ROUNDED = "auto", "int8", "1bit", "topk", "powersgd", "user"


def by_path(leaves):
    """Less what is no longer kept or is newly kept, and the `.value` that ends NNX's paths."""
    unused = "[\"['base']\"]", ".window_start"
    kept = (path for path in leaves if not any(name in path for name in unused))
    return {path.replace(".value", ""): leaves[path] for path in kept}


def recorded(name, moment, folder=RELEASED):
    with np.load(folder / name / f"{moment}.npz") as arrays:
        return by_path(arrays)


def exact(leaves):
    return {path: x for path, x in leaves.items() if not any(name in path for name in ROUNDED)}


def assert_nothing_is_lost(state, gradient):
    """Under SGD at rate 1, a parameter is minus all that was sent."""
    for name, sent in state.params.items():
        unsent = np.asarray(state.opt_state.reducer.compressor[f"['{name}']"]["residual"])
        assert_close(unsent.mean(0) - np.asarray(sent)[0], gradient, atol=1e-5)


@pytest.mark.parametrize(
    "name",
    [
        "weighted",
        "frozen",
        *(pytest.param(x, marks=slow) for x in ("compressors", "nnx_optimizer")),
    ],
)
def test_a_stored_run_opens_whole_and_continues(name):
    run = runs.RUNS[name]()
    newer = gr.restore_checkpoint(VERSION_2 / name, run.state)
    assert_same_bits(by_path(runs.on_host(newer)), recorded(name, "saved", VERSION_2))
    state = gr.restore_checkpoint(RELEASED / name, run.state)
    assert_same_bits(by_path(runs.on_host(state)), recorded(name, "saved"))
    if name == "compressors":
        assert_same_bits(state.window_start, state.model_state)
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


@slow
def test_an_nnx_optimizer_keeps_its_residuals_on_fewer_replicas():
    saved = recorded("nnx_optimizer", "saved")
    state = gr.restore_checkpoint(RELEASED / "nnx_optimizer", runs.nnx_optimizer(replicas=2).state)
    for path, x in by_path(runs.on_host(state)).items():
        assert_close(x, np.stack([saved[path].mean(0)] * 2))


def test_version_2_is_as_the_manual_describes():
    folder = VERSION_2 / "compressors" / "3"
    manifest = json.loads((folder / "manifest" / "metadata").read_text())
    checksum = manifest.pop("checksum")
    assert hashlib.sha256(json.dumps(manifest).encode()).hexdigest() == checksum
    path = ".opt_state.reducer.compressor[\"['topk']\"]['residual']"
    leaf = manifest["leaves"][path]
    array = np.zeros([leaf["replicas"], *leaf["shape"]], leaf["dtype"])
    for piece in leaf["pieces"]:
        data = (folder / manifest["arrays"] / piece["file"]).read_bytes()
        data = data[piece["offset"] :][: piece["bytes"]]
        assert zlib.crc32(data) == piece["crc32"]
        array[tuple(slice(*span) for span in piece["box"])].flat = np.frombuffer(data, array.dtype)
    assert_same_bits(array, recorded("compressors", "saved", VERSION_2)[path])
