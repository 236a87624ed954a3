"""Writes those of `runs.RUNS` that a folder lacks, with whichever gradreduce is on the path.

    PYTHONPATH=A_CHECKOUT:tests python tests/checkpoints/write.py tests/checkpoints/FOLDER

Beside each checkpoint go the state that was saved and the state that the unbroken run ended in.
`release_0_1` was written by commit 3d7e68f, in format version 1. Stored folders stand for what
users hold, so never write one again.
"""

import sys
from pathlib import Path

import jax
import numpy as np

if __name__ == "__main__":
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 8)
    from checkpoints import runs

    import gradreduce as gr

    folder = Path(sys.argv[1])
    for name in [name for name in runs.RUNS if not (folder / name).exists()]:
        run = runs.RUNS[name]()
        state = runs.advanced(run, run.state, 1, runs.SAVED_AT)
        gr.save_checkpoint(folder / name, state, runs.SAVED_AT)
        np.savez_compressed(folder / name / "saved.npz", **runs.on_host(state))
        state = runs.advanced(run, state, runs.SAVED_AT + 1, runs.LAST)
        np.savez_compressed(folder / name / "last.npz", **runs.on_host(state))
    for mark in folder.rglob("commit_success.txt"):  # Orbax writes the absolute path into these.
        mark.write_text(mark.read_text().partition(" to ")[0])
