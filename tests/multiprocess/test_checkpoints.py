"""Checkpoints in one real job, whose ranks are not JAX's process indices."""

from pathlib import Path

import jax
import jax.numpy as jnp
import jobs
import numpy as np
import pytest
from replicas import assert_same_bits

import gradreduce as gr

pytestmark = pytest.mark.slow

VALUES = np.arange(32, dtype=np.float32).reshape(4, 8)
OUTCOMES = {
    "own rows": [True, [{"rank": 0}, {"rank": 1}]],
    "another mesh": [True, 3],
    "same leading axis": [
        {"model": [True, [4, 8]], "equal": [True, [4, 8]], "rows": [True, [8, 8]]},
        True,
        True,
    ],
    "damage": [1, True, 2],
    "background": [True, float(VALUES.sum()), [0, 1]],
    "background failure": [True, True, 3],
    "alone": [1, 1],
}
ERRORS = {
    "unshared save": ("RuntimeError", "is not shared"),
    "unshared latest": ("RuntimeError", "is not shared"),
    "unshared restore": ("RuntimeError", "is not shared"),
    "other runs": ("RuntimeError", "is not shared"),
    "other steps": ("ValueError", "the same step"),
    "other values": ("ValueError", "state[0] differs between the processes"),
    "bad metadata": ("TypeError", "metadata is {0}"),
    "other waits": ("ValueError", "replica_axis and wait"),
    "other resets": ("ValueError", "the same reset_reducer"),
    "taken": ("FileExistsError", "already holds checkpoint 1"),
}


def test_the_ranks_succeed_together_or_fail_together(tmp_path):
    result = jobs.run(Path(__file__).with_name("scripts") / "checkpoints.py", 2, 2, args=[tmp_path])
    assert result.status == 0, result
    for found in map(result.json, range(2)):
        assert {name: found[name] for name in OUTCOMES} == OUTCOMES
        for name, (kind, text) in ERRORS.items():
            assert found[name].startswith(kind) and text in found[name], name
    assert not [x for x in tmp_path.glob("[ob]*/**/*") if x.is_file()]

    # One process opens what two wrote, with the replicas in the order that pmap gave them.
    assert_same_bits(gr.restore_params(tmp_path / "sharded"), VALUES)
    assert_same_bits(gr.restore_params(tmp_path / "last", like=VALUES), VALUES)
    start = {"reducer": gr.DistributedGradReducer(compression="2bit").init(VALUES[0]), "w": 0}
    for count, expected in ((4, VALUES), (3, np.stack([VALUES.mean(0)] * 3))):
        like = jax.tree.map(lambda x, n=count: np.stack([jnp.asarray(x)] * n), start)
        state = gr.restore_checkpoint(tmp_path / "pmap", like)
        assert_same_bits(state["reducer"].compressor[""]["residual"], expected)


def test_a_background_failure_that_nobody_waits_for_fails_the_job(tmp_path):
    script = """
        import sys
        import gradreduce as gr

        gr.init()
        gr.save_checkpoint(sys.argv[1], {"params": 1.0}, 2)
        gr.save_checkpoint(sys.argv[1], {"params": 1.0}, 1, wait=False)
    """
    result = jobs.run(script, args=[tmp_path])
    assert result.status == 1, result
    assert result.output.count("already holds checkpoint 2") >= 2, result


@pytest.mark.parametrize(("ending", "status"), [("sys.exit(99)", 99), ("1 / 0", 1)])
def test_a_rank_that_fails_first_finishes_its_background_save(ending, status, tmp_path):
    script = f"""
        import sys, time
        import gradreduce as gr
        from gradreduce.checkpoint import _version_2

        gr.init()
        write = _version_2.write_pieces
        _version_2.write_pieces = lambda *args: time.sleep(2.5) or write(*args)
        gr.save_checkpoint(sys.argv[1], {{"params": 1.5}}, 1, wait=False)
        if gr.rank() == 1:
            {ending}
    """
    result = jobs.run(script, args=[tmp_path])
    assert result.status == status and "waiting for the background save" in result.output, result
    assert gr.restore_params(tmp_path) == 1.5
