"""Peak memory and time of a save and a restore, each in a process of its own. Linux only.

    python benchmarks/checkpoint.py

The state is Adam's, with 2-bit residuals, on four CPU devices. Memory is the most that the process
held during the call, less what it held before it had a state, over the state's size. A restore into
a whole state holds two states; one from shapes alone holds one.
"""

import argparse
import gc
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import jax
import numpy as np
import optax

import gradreduce as gr

DEVICES = 4


def resident(field):
    return 1024 * int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def filled_state(leaves, side, is_sharded):
    """Of ones, since zeros are not written."""
    mesh = jax.sharding.Mesh(np.array(jax.devices()), ("data",))
    spec = jax.P("data") if is_sharded else jax.P()
    reducer = gr.DistributedGradReducer(compression="2bit")
    step = gr.TrainStep(lambda *_: 0.0, optax.adam(0.1), reducer, mesh=mesh)
    sharding = jax.NamedSharding(mesh, spec)
    params = [jax.device_put(np.ones((side, side), "f"), sharding) for _ in range(leaves)]
    add = jax.jit(lambda x: x + np.ones((), x.dtype), donate_argnums=0)
    return jax.block_until_ready(jax.tree.map(add, step.init(params)))


def measure(call, folder, is_sharded):
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", DEVICES)
    with tempfile.TemporaryDirectory() as other:  # Loads the libraries.
        gr.save_checkpoint(other, small := filled_state(8, 8, is_sharded), 1)
        gr.restore_checkpoint(other, small)
    empty = resident("VmRSS")
    state = filled_state(8, 1024, is_sharded)
    size = sum(x.data.nbytes for leaf in jax.tree.leaves(state) for x in leaf.addressable_shards)
    if call == "restore from shapes":
        state = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding), state
        )
    gc.collect()
    Path("/proc/self/clear_refs").write_text("5")  # Starts the peak afresh.
    start = time.perf_counter()
    if call == "save":
        gr.save_checkpoint(folder, state, 1)
    else:
        jax.block_until_ready(gr.restore_checkpoint(folder, state))
    seconds, peak = time.perf_counter() - start, (resident("VmHWM") - empty) / size
    print(f"{call:20} state {size / 2**20:4.0f} MiB  peak {peak:.2f}x  {seconds:.2f} s", flush=True)


def main():
    calls = ["save", "restore", "restore from shapes"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sharded", action="store_true", help="parameters split over the devices")
    parser.add_argument("--calls", nargs="+", choices=calls, default=calls)
    parser.add_argument("--in-folder", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.in_folder:
        return measure(args.calls[0], args.in_folder, args.sharded)
    # Otherwise glibc keeps what building the state freed, and that would be counted.
    env = {**os.environ, "MALLOC_MMAP_THRESHOLD_": "65536"}
    with tempfile.TemporaryDirectory() as folder:
        for call in args.calls:
            options = ["--in-folder", folder, "--calls", call, *["--sharded"] * args.sharded]
            subprocess.run([sys.executable, __file__, *options], env=env, check=True)


if __name__ == "__main__":
    main()
