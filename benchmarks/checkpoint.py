"""The memory that checkpoints take, how long they hold up training, and kills. Linux only.

    python benchmarks/checkpoint.py              # the peak memory and time of each call
    python benchmarks/checkpoint.py --stall 7    # the training time that a save costs, in 7 trials
    python benchmarks/checkpoint.py --kills 20   # kill -9 at 20 random moments of background saves

The state is Adam's, with 2-bit residuals, on four CPU devices. Memory is the most that the process
held during the call, less what it held before it had a state, over the state's size. A restore into
a whole state holds two states; one from shapes alone holds one.

A background save holds training up until the call returns, and then slows the steps that run beside
it. `--stall` times both, with two kinds of step. Real steps on CPU devices compete with the save
for cores. Steps that mostly sleep stand in for an accelerator's, which leave the host's cores free.
"""

import argparse
import gc
import itertools
import os
import random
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
add = jax.jit(lambda x, n: x + n.astype(x.dtype), donate_argnums=0)


def resident(field):
    return 1024 * int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def started(leaves, side, is_sharded):
    """A step, and a state that is full of ones, since zeros are not written."""
    mesh = jax.sharding.Mesh(np.array(jax.devices()), ("data",))
    spec = jax.P("data") if is_sharded else jax.P()
    reducer = gr.DistributedGradReducer(compression="2bit")
    step = gr.TrainStep(
        lambda ws, x: sum((w * x).sum() for w in ws), optax.adam(0.1), reducer, mesh=mesh
    )
    sharding = jax.NamedSharding(mesh, spec)
    params = [jax.device_put(np.zeros((side, side), "f"), sharding) for _ in range(leaves)]
    return step, incremented(step.init(params))


def incremented(state, by=1):
    """Adds to every value in place, as a step does that is given the state."""
    return jax.block_until_ready(jax.tree.map(lambda x: add(x, np.int32(by)), state))


def measure(call, folder, is_sharded):
    with tempfile.TemporaryDirectory() as other:  # Loads the libraries.
        gr.save_checkpoint(other, small := started(8, 8, is_sharded)[1], 1)
        gr.restore_checkpoint(other, small)
    empty = resident("VmRSS")
    _, state = started(8, 1024, is_sharded)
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
    elif call == "background save":
        gr.save_checkpoint(Path(folder, "background"), state, 1, wait=False).wait()
    else:
        jax.block_until_ready(gr.restore_checkpoint(folder, state))
    seconds, peak = time.perf_counter() - start, (resident("VmHWM") - empty) / size
    print(f"{call:20} state {size / 2**20:4.0f} MiB  peak {peak:.2f}x  {seconds:.2f} s", flush=True)


def stall(trials, folder, is_sharded):
    step, state = started(8, 1024, is_sharded)
    numbers, small = itertools.count(), jax.numpy.zeros(())

    def real_step():
        nonlocal state
        state = jax.block_until_ready(step(state, np.ones(DEVICES, "f"))[0])

    def sleeping_step():
        nonlocal small
        small = incremented(small)  # Dispatching needs the interpreter, as the save's thread does.
        time.sleep(0.02)

    def seconds(work):
        start = time.perf_counter()
        return work(), time.perf_counter() - start

    def save(wait):
        return gr.save_checkpoint(folder, state, next(numbers), keep=1, wait=wait)

    def trial(one_step, steps):
        """The seconds of a blocking save, of a background call, and that its steps lose."""

        def train():
            return seconds(lambda: [one_step() for _ in range(steps)])[1]

        blocking, before = seconds(lambda: save(True))[1], train()
        saving, call = seconds(lambda: save(False))
        beside = train() + seconds(saving.wait)[1]  # A save that outlasts the steps counts too.
        return blocking, call, beside - (before + train()) / 2

    for one_step in (sleeping_step, real_step):
        one_step(), save(True)
        steps = 1 + int(3 * seconds(lambda: save(True))[1] / seconds(one_step)[1])
        blocking, call, lost = np.transpose([trial(one_step, steps) for _ in range(trials)])
        print(f"{steps} x {one_step.__name__.replace('_', ' ')}: median (least to most)")
        for name, values in {
            "blocking save, s": blocking,
            "background call, s": call,
            "lost by later steps, s": lost,
            "call / blocking": call / blocking,
            "(call + lost) / blocking": (call + lost) / blocking,
        }.items():
            print(f"  {name:25}{np.median(values):6.2f} ({min(values):.2f} to {max(values):.2f})")


def save_until_killed(folder, is_sharded):
    """Every value in checkpoint `n` is `n`. It prints the number of each save that has ended."""
    done = gr.latest_checkpoint(folder) or 0
    state = incremented(started(8, 1024, is_sharded)[1], done)
    for number in itertools.count(done + 1):
        start = time.perf_counter()
        saving = gr.save_checkpoint(folder, state, number, keep=1, wait=False)
        state = incremented(state)
        saving.wait()
        print(number, time.perf_counter() - start, flush=True)


def kill(count, folder, command, is_sharded):
    like, whole, unfinished = started(8, 1024, is_sharded)[1], 0, 0
    for _ in range(count):
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as child:
            first = child.stdout.readline()
            time.sleep(random.uniform(0, 2 * float(first.split()[1])))
            child.kill()
            ended = int([first, *child.stdout][-1].split()[0])
        unfinished += len(list(Path(folder).glob("*/arrays/*"))) > 1
        latest = gr.latest_checkpoint(folder)
        state = gr.restore_checkpoint(folder, like, latest)
        is_right = all(np.all(np.asarray(x) == latest) for x in jax.tree.leaves(state))
        whole += is_right and latest >= ended
    print(f"{whole} of {count} kills left a whole checkpoint, no older than the last save to end.")
    print(f"{unfinished} of them fell while files were being written or deleted.")
    sys.exit(whole < count)


def main():
    calls = ["save", "background save", "restore", "restore from shapes"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sharded", action="store_true", help="parameters split over the devices")
    parser.add_argument("--calls", nargs="+", choices=calls, default=calls)
    parser.add_argument("--stall", type=int, metavar="TRIALS", help="time lost to a save")
    parser.add_argument("--kills", type=int, help="how often to kill a process that is saving")
    parser.add_argument("--in-folder", help=argparse.SUPPRESS)
    args = parser.parse_args()
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", DEVICES)
    if args.in_folder and args.kills:
        return save_until_killed(args.in_folder, args.sharded)
    if args.in_folder:
        return measure(args.calls[0], args.in_folder, args.sharded)
    # Otherwise glibc keeps what building the state freed, and that would be counted.
    env = {**os.environ, "MALLOC_MMAP_THRESHOLD_": "65536"}
    with tempfile.TemporaryDirectory() as folder:
        child = [sys.executable, __file__, "--in-folder", folder, *["--sharded"] * args.sharded]
        if args.stall:
            return stall(args.stall, folder, args.sharded)
        if args.kills:
            return kill(args.kills, folder, [*child, "--kills", "1"], args.sharded)
        for call in args.calls:
            subprocess.run([*child, "--calls", call], env=env, check=True)


if __name__ == "__main__":
    main()
