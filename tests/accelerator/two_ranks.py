"""One of two ranks: reduces with each compressor named, updates a table, and reports on both."""

import hashlib
import json
import os
import sys

# NCCL refuses two ranks on one GPU unless it takes them for two hosts, which it joins by sockets.
os.environ.update(NCCL_HOSTID=f"host{os.getpid()}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")

import jax
import jax.numpy as jnp
import numpy as np

import gradreduce as gr

SHAPE = (256, 128)


def outcome(found, expected):
    error = np.linalg.norm(found - expected) / np.linalg.norm(expected)
    return {"bits": hashlib.sha256(found.tobytes()).hexdigest(), "error": float(error)}


def reduce_with_each():
    """The sum of four steps' results, of gradients whose mean has rank 2."""
    rng = np.random.default_rng(0)
    mean = 0.2 * rng.normal(size=(SHAPE[0], 2)) @ rng.normal(size=(2, SHAPE[1]))
    own = np.float32(mean + (-1) ** gr.rank() * 0.1 * rng.normal(size=SHAPE))
    for name in sys.argv[1:]:
        reducer = gr.DistributedGradReducer(compression=name)

        def steps(grad, reducer=reducer):
            def step(state, _):
                return reducer.update(grad, state)[::-1]

            return jax.lax.scan(step, reducer.init(grad), length=4)[1].sum(0)

        yield name, outcome(np.asarray(jax.pmap(steps, "data")(own[None]))[0], 4 * mean)


def add_repeated_rows():
    """Thousands of terms meet in each row, so any freedom in their order shows in the bits."""
    rng = np.random.default_rng(1)
    ids, values = rng.integers(0, 4, (2, 8192), np.int32), rng.normal(size=(2, 8192, 32))
    expected = np.zeros((4, 32))
    np.add.at(expected, ids, values / 2)

    def update(ids, values):
        rows = gr.DistributedGradReducer()(gr.RowTensor(ids, values, expected.shape))
        return gr.apply_updates(jnp.zeros(expected.shape), rows)

    own = slice(gr.rank(), gr.rank() + 1)
    return outcome(np.asarray(jax.pmap(update, "data")(ids[own], values[own]))[0], expected)


gr.init()
results = {**dict(reduce_with_each()), "rows": add_repeated_rows()}
print(json.dumps({"platforms": [device.platform for device in jax.devices()], **results}))
