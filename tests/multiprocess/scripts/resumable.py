"""Trains from the latest checkpoint in a folder. Told to, a rank is killed on the first attempt."""

import json
import os
import signal
import sys
import threading
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax

import gradreduce as gr


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def die_once_the_save_has_begun(folder):
    while not list(folder.glob("6*/*")):
        time.sleep(0.001)
    die()


def loss(w, x, key):
    return jnp.mean((x @ w - jax.random.normal(key)) ** 2)


def started(mesh):
    reducer = gr.DistributedGradReducer(compression="2bit", accumulation_steps=2)
    step = gr.TrainStep(loss, optax.adam(0.1), reducer, loss_scale="dynamic", mesh=mesh)
    return step, step.init(np.ones(40, np.float32), key=jax.random.key(0))


def batch(number):
    return np.random.default_rng([number, gr.rank()]).standard_normal((4, 40), np.float32)


def main(folder, fault, layout):
    if os.environ.get("GRADREDUCE_RESTART_COUNT", "0") != "0":
        fault = "none"
    gr.init()
    mesh = jax.sharding.Mesh(np.array(jax.devices()), ("data",)) if layout == "mesh" else None
    step, fresh = started(mesh)
    start = gr.latest_checkpoint(folder) or 0
    state, found = gr.restore_checkpoint(folder, fresh) if start else fresh, {"start": start}
    for number in range(start + 1, 9):
        state, _ = step(state, batch(number))
        if (fault, number, gr.rank()) == ("training", 5, 1):
            die()
        if (fault, number, gr.rank()) == ("saving", 6, 0):
            threading.Thread(target=die_once_the_save_has_begun, args=[folder], daemon=True).start()
        if number % 3 == 0:
            gr.save_checkpoint(folder, state, number)
            found["saved"] = step.params(state).tolist()
    for number in range(1, 9):
        fresh, _ = step(fresh, batch(number))
    found |= {"resumed": step.params(state).tolist(), "unbroken": step.params(fresh).tolist()}
    print(json.dumps(found))


if __name__ == "__main__":
    main(Path(sys.argv[1]), *sys.argv[2:])
