"""Trains with local steps, a site in each process, and prints what this rank saw.

In the second round, rank 1 takes no step until rank 0 has taken all but the round's last.
"""

import json
import sys
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

import gradreduce as gr

EVERY, STEPS, WIDTH = 40, 90, 256
ADAM, OUTER = optax.adam(1e-3, eps=1e-3), optax.sgd(0.7, 0.9, nesterov=True)
FIRST = np.random.default_rng(0).standard_normal((WIDTH, WIDTH), np.float32) / 16


def loss(w, x):
    return jnp.mean((jnp.tanh(x @ w) - x) ** 2) * WIDTH


def batch(number, site):
    x = np.random.default_rng([number, site]).standard_normal((4, WIDTH), np.float32)
    return x * np.float32(np.nan if (number, site) == (5, 1) else 1)


def started(layout):
    local, params = gr.LocalSteps(ADAM, EVERY, outer=OUTER), FIRST
    if layout == "no mesh":
        step = gr.TrainStep(loss, local)
        return step, step.init(params)
    mesh = Mesh(np.reshape(jax.devices(), (2, -1)), ("site", "device"))
    if layout == "tensor":
        reducer = gr.DistributedGradReducer("site")
        params = jax.device_put(params, jax.NamedSharding(mesh, P(None, "device")))
    else:
        reducer = gr.DistributedGradReducer(mesh.axis_names, compress_over="site")
    step = gr.TrainStep(loss, local, reducer, mesh=mesh)
    return step, step.init(params)


def main(folder, layout):
    from sockets import bytes_received

    gr.init()
    (step, state), site = started(layout), jax.process_index()
    losses, skipped, received, signal = [], [], [], folder / "rank 0 is ahead"
    for number in range(STEPS):
        while (site, number) == (1, EVERY) and not signal.exists():
            time.sleep(0.01)
        if (site, number) == (0, 2 * EVERY - 1):
            signal.touch()
        before = bytes_received()
        state, metrics = jax.block_until_ready(step(state, batch(number, site)))
        received.append(bytes_received() - before)
        losses.append(float(metrics.loss))
        skipped += [number] if metrics.skipped else []
    gr.save_checkpoint(folder / "run", state, STEPS)
    count = int(step.opt_state(state)[0].count)
    print(json.dumps({"losses": losses, "skipped": skipped, "received": received, "count": count}))


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
