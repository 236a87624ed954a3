"""Prints, for each named compressor, the kernel's count of bytes over what traffic reports."""

import json
import sys

import jax
import numpy as np
from sockets import bytes_received

import gradreduce as gr

STEPS = 4

gr.init()


def ratio(compression, like):
    reducer = gr.DistributedGradReducer(compression=compression)
    grads, state = gr.replicate(like), gr.replicate(jax.jit(reducer.init)(like))
    update = jax.pmap(reducer.update, "data")
    jax.block_until_ready(update(grads, state))
    gr.barrier()
    before = bytes_received()
    gr.barrier()
    for _ in range(STEPS):
        jax.block_until_ready(update(grads, state))
    counted = bytes_received() - before
    # What all ranks received is what all sent.
    mean = np.mean(gr.allgather_object(counted)) / STEPS
    return mean / reducer.traffic(like, gr.size()).bytes_per_step


dense = np.ones((3, 3, 256, 256), np.float32)
rows = gr.RowTensor(np.arange(1000, dtype=np.int32), np.ones((1000, 64), np.float32), (10**6, 64))
ratios = {x: ratio("fp16", rows) if x == "rows" else ratio(x, dense) for x in sys.argv[1:]}
print(json.dumps(ratios))
