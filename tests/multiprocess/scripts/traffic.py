"""Prints, for each named compressor, the kernel's count of bytes over what traffic reports."""

import contextlib
import json
import os
import socket
import struct
import sys

import jax
import numpy as np

import gradreduce as gr

STEPS = 4
BYTES_RECEIVED_OFFSET = 128  # in Linux's struct tcp_info

gr.init()


def bytes_received():
    """Over all of this process's TCP sockets, so that other jobs on loopback do not count."""
    total = 0
    for name in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):  # not a TCP socket
            connection = socket.socket(fileno=int(name))
            try:
                info = connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 256)
            finally:
                connection.detach()
            total += struct.unpack_from("Q", info, BYTES_RECEIVED_OFFSET)[0]
    return total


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
