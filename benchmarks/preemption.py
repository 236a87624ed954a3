"""Stops a job by a signal at a random moment, again and again, and checks that nothing is lost.

    python benchmarks/preemption.py --tries 20

Two unevenly paced ranks train with compression. Each try sends SIGTERM or SIGUSR1 to the launcher
or to one rank, and must leave a checkpoint of the last step taken. The run then goes on to its
end, which must have the bits of a run that was never stopped.
"""

import argparse
import hashlib
import itertools
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

MOST_SECONDS_TO_SIGNAL = 0.3


def train(directory: str, last_step: int, *, is_paced: bool) -> None:
    import jax
    import jax.numpy as jnp
    import numpy as np
    import optax

    import gradreduce as gr

    gr.init()
    reducer = gr.DistributedGradReducer(compression="int8")
    step = gr.TrainStep(lambda w, x: jnp.mean((x @ w - x**2) ** 2), optax.adam(1e-2), reducer)
    state, position = step.init(np.zeros((64, 64), np.float32)), 0
    if (done := gr.latest_checkpoint(directory)) is not None:
        state = gr.restore_checkpoint(directory, state, done)
        position = gr.checkpoint_metadata(directory, done)[gr.rank()]

    def batches():
        for index in range(position, last_step):
            time.sleep(is_paced * random.uniform(0, 0.01 + 0.04 * gr.rank()))
            yield np.random.default_rng([index, gr.rank()]).normal(size=(16, 64))

    for count, batch in enumerate(gr.together(batches())):
        state, _ = step(state, batch)
        position += 1
        if gr.stop_requested():
            gr.save_checkpoint(directory, state, position, keep=1, metadata=position)
            break
        if count == 0:
            print("pid", os.getpid())
    shards = [x.addressable_data(0) for x in jax.tree.leaves(state)]
    digest = hashlib.sha256(b"".join(np.asarray(shard).tobytes() for shard in shards))
    print("end", position, digest.hexdigest())


def start(directory: Path, last_step: int, *options: str) -> subprocess.Popen[str]:
    launcher = [sys.executable, "-m", "gradreduce", "run", "-np", "2", "--cpu-devices", "1"]
    rank = [__file__, "--train", str(directory), "--last-step", str(last_step), *options]
    return subprocess.Popen([*launcher, *rank], stdout=subprocess.PIPE, text=True)


def said(job: subprocess.Popen[str], word: str) -> list[list[str]]:
    """Waits for a line with `word` from each rank, and returns what follows it."""
    assert job.stdout is not None
    lines = (line.split() for line in job.stdout if f"] {word} " in line)
    return [words[2:] for words in sorted(itertools.islice(lines, 2))]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--tries", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--train", help=argparse.SUPPRESS)
    parser.add_argument("--last-step", type=int, help=argparse.SUPPRESS)
    parser.add_argument("--paced", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.train:
        train(args.train, args.last_step, is_paced=args.paced)
        return 0

    moments = random.Random(args.seed)
    targets = itertools.cycle(["the launcher", "rank 1", "rank 0"])
    numbers = itertools.cycle([signal.SIGTERM, signal.SIGUSR1])
    saved = position = 0
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["JAX_COMPILATION_CACHE_DIR"] = f"{scratch}/cache"
        os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
        directory = Path(scratch, "stopped")
        for _, target, number in zip(range(args.tries), targets, numbers, strict=False):
            with start(directory, position + 2000, "--paced") as job:
                pids = {f"rank {r}": int(pid) for r, (pid,) in enumerate(said(job, "pid"))}
                time.sleep(moments.uniform(0, MOST_SECONDS_TO_SIGNAL))
                os.kill(pids.get(target, job.pid), number)
                steps = [int(step) for step, _ in said(job, "end")]
            position = max(steps, default=position)
            has_saved = steps == [position] * 2 and (directory / str(position)).is_dir()
            saved += has_saved
            print(f"{number.name} to {target}: stopped at {steps}, saved: {has_saved}", flush=True)
        ends = []
        for folder in (directory, Path(scratch, "unbroken")):
            with start(folder, position + 10) as job:
                ends.append(said(job, "end"))
    is_same = len(ends[0]) == 2 and ends[0] == ends[1]
    print(f"Saved in {saved} of {args.tries} tries; same bits: {'yes' if is_same else 'no'}")
    return 0 if saved == args.tries and is_same else 1


if __name__ == "__main__":
    sys.exit(main())
