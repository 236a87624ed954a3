"""Kills and returns the machines of an elastic job, and compares it with an unbroken run.

    python benchmarks/soak.py --kills 30

Three launchers on loopback stand for machines, and train the demo's denoiser with compression.
Machine 1 or 2 is killed, by SIGKILL to its launcher and its rank: in a step, in a save, or while
the job restarts to take it in. It returns at once, or when the other two have taken a step. It
needs Linux and the demo extra.
"""

import argparse
import contextlib
import itertools
import math
import os
import queue
import random
import secrets
import signal
import socket
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

sys.path.append(str(Path(__file__).parents[1] / "examples"))

BATCH_SIZE = 18  # Over all ranks, whether two or three.
SAVE_EVERY = 5
STEPS_A_KILL = 15
# While kills are still to come, so that the run outlasts them.
PAUSE_SECONDS = {"demo": 0.05, "linear": 0.2}
# When a machine is killed, and whether it stays away until the others have taken a step.
KILLS = [("save", True), ("restart", False), ("step", False)]
KILLS += [("step", True), ("restart", False), ("save", False)]
LIMIT_SECONDS = 120
MARK = "GRADREDUCE_SOAK"


def make_data(model: str) -> np.ndarray:
    if model == "linear":
        return np.random.default_rng(0).integers(256, size=(4096, 4, 4, 3), dtype=np.uint8)
    from support import photographs

    return next(photographs.random_patches(photographs.bundled().training, 4096, 40))


def make_model(model: str) -> tuple[Any, Callable[..., Any]]:
    import jax

    if model == "linear":
        return np.zeros((3, 3), np.float32), lambda w, pair: ((pair[0] @ w - pair[1]) ** 2).mean()
    import denoise

    def loss(params: Any, pair: Any) -> Any:
        return denoise.SSIM().loss(denoise.denoise(params, pair[0]), pair[1])

    return jax.jit(denoise.init_params)(jax.random.key(0)), loss


def train(scratch: Path, run: str, model: str, steps: int, every: int | None) -> None:
    import jax
    import optax

    import gradreduce as gr

    print("pid", os.getpid())
    gr.init()
    data = np.load(scratch / "data.npy", mmap_mode="r")

    def pair(clean: np.ndarray, seed: int, share: slice) -> tuple[np.ndarray, np.ndarray]:
        noisy = clean / 255 + np.random.default_rng(seed).normal(0, 0.15, clean.shape)
        return np.float32(noisy.clip(0, 1)[share]), np.float32(clean[share] / 255)

    params, loss = make_model(model)
    rate = optax.warmup_cosine_decay_schedule(0, 3e-3, steps // 20, steps)
    optimizer = gr.LocalSteps(optax.adam(rate, b1=0.5), every) if every else optax.adam(rate)
    step = gr.TrainStep(loss, optimizer, gr.DistributedGradReducer(compression="int4"))
    state = step.init(params)
    if (done := gr.latest_checkpoint(scratch / run)) is not None:
        state = gr.restore_checkpoint(scratch / run, state, done)
    for number in range((done or 0) + 1, steps + 1):
        chosen = np.random.default_rng(number).integers(256, len(data), BATCH_SIZE)
        state, metrics = step(state, pair(data[chosen], number, slice(gr.rank(), None, gr.size())))
        print("step", number, "of", gr.size(), "loss", float(metrics.loss))
        is_stopping = gr.stop_requested()
        if is_stopping or (run == "broken" and number % SAVE_EVERY == 0):
            print("saving")
            gr.save_checkpoint(scratch / run, state, number, keep=2)
            print("saved")
        if is_stopping:
            return
        time.sleep(PAUSE_SECONDS[model] * (scratch / "slowly").exists())
    state = step.flush(state)
    if gr.rank() == 0:
        print("final", float(jax.jit(loss)(step.params(state), pair(data[:256], 0, slice(None)))))


class Job:
    """Three launchers, and the lines that they print."""

    def __init__(self, rank_arguments: list[str], log: Any) -> None:
        with socket.create_server(("127.0.0.1", 0)) as free:
            self._port = free.getsockname()[1]
        self._arguments, self._log = rank_arguments, log
        self._lines: queue.SimpleQueue[tuple[int, float, str]] = queue.SimpleQueue()
        self._rank_pids: dict[int, int] = {}
        self.kill_times: list[float] = []
        self.first_step_times: list[float] = []  # One for each run that came so far.
        self.launchers: dict[int, subprocess.Popen[str]] = {}
        for machine in range(3):
            self.start(machine)

    def start(self, machine: int) -> None:
        command = [sys.executable, "-m", "gradreduce", "run", "-np", "1", "--cpu-devices", "1"]
        command += ["--nnodes", "2:3", "--node-rank", str(machine), "--master-addr", "127.0.0.1"]
        command += ["--master-port", str(self._port), __file__, *self._arguments]
        self.launchers[machine] = launcher = subprocess.Popen(
            command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
        )
        threading.Thread(target=self._read, args=(machine, launcher.stdout), daemon=True).start()

    def _read(self, machine: int, output: Any) -> None:
        is_starting = False
        for line in output:
            if machine == 0 and is_starting and "] step " in line:
                self.first_step_times.append(time.monotonic())
            is_starting = ": starting " in line or (is_starting and "] step " not in line)
            if "] pid " in line:
                self._rank_pids[machine] = int(line.split()[-1])
            print(f"{time.monotonic():.2f} machine {machine}: {line}", end="", file=self._log)
            self._lines.put((machine, time.monotonic(), line))

    def await_line(self, machine: int, *texts: str) -> tuple[float, str]:
        """The first line from now on in which `machine` prints all of `texts`, and its time."""
        start = time.monotonic()
        while True:
            sender, at, line = self._lines.get(timeout=start + LIMIT_SECONDS - time.monotonic())
            if sender == machine and at > start and all(text in line for text in texts):
                return at, line

    def kill(self, machine: int) -> None:
        self.kill_times.append(time.monotonic())
        self.launchers[machine].kill()
        with contextlib.suppress(ProcessLookupError):
            os.kill(self._rank_pids.pop(machine), signal.SIGKILL)
        self.launchers[machine].wait()

    def recovery_seconds(self) -> list[float]:
        """From each kill to the next step, unless another kill came first."""
        spans = itertools.pairwise([*self.kill_times, math.inf])
        firsts = (
            [t - kill for t in self.first_step_times if kill < t < end] for kill, end in spans
        )
        return [seconds[0] for seconds in firsts if seconds]

    def final_loss(self) -> float:
        loss = float(self.await_line(0, "] final ")[1].split()[-1])
        statuses = [launcher.wait(LIMIT_SECONDS) for launcher in self.launchers.values()]
        assert statuses == [0, 0, 0], statuses
        return loss

    def close(self) -> None:
        for launcher in self.launchers.values():
            launcher.kill()
            launcher.wait()


def kill_and_return(job: Job, moment: str, stays_away: bool, choices: random.Random) -> None:
    victim = choices.choice([1, 2])
    if moment == "restart":
        job.await_line(victim, ": starting 3 ")
        job.await_line(victim, "] pid ")
        time.sleep(choices.uniform(0, 1))
    else:
        job.await_line(victim, "] step ", " of 3 ")
        if moment == "save":
            job.await_line(victim, "] saving")
        time.sleep(choices.uniform(0, 0.01 if moment == "save" else 0.5))
    job.kill(victim)
    job.await_line(0, ": starting 2 ")
    if stays_away:
        job.await_line(0, "] step ", " of 2 ")
    job.start(victim)
    print(f"Machine {victim} was killed in a {moment}, and returns", flush=True)


def processes_left(scratch: str) -> int:
    count = 0
    for path in Path("/proc").glob("[0-9]*/environ"):
        with contextlib.suppress(OSError):
            count += f"{MARK}={scratch}".encode() in path.read_bytes()
    return count


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--kills", type=int, default=30)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--model", choices=["demo", "linear"], default="demo")
    parser.add_argument("--every", type=int, help="take local steps, this many in a round")
    parser.add_argument("--log", default=os.devnull, help="a file for all that the machines print")
    parser.add_argument("--train", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    steps = 100 + STEPS_A_KILL * args.kills
    if args.train:
        train(Path(args.train[0]), args.train[1], args.model, steps, args.every)
        return 0

    choices = random.Random(args.seed)
    kills = list(itertools.islice(itertools.cycle(KILLS), args.kills))
    choices.shuffle(kills)
    with tempfile.TemporaryDirectory() as scratch, open(args.log, "w", buffering=1) as log:
        np.save(f"{scratch}/data.npy", make_data(args.model))
        os.environ |= {
            MARK: scratch,
            "GRADREDUCE_SECRET": secrets.token_hex(32),
            "JAX_COMPILATION_CACHE_DIR": f"{scratch}/cache",
            "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
        }
        options = ["--kills", str(args.kills), "--model", args.model, "--train", scratch]
        options = ["--every", str(args.every), *options] if args.every else options
        Path(scratch, "slowly").touch()
        with contextlib.closing(Job([*options, "broken"], log)) as job:
            for kill in kills:
                kill_and_return(job, *kill, choices)
            job.await_line(0, "] step ", " of 3 ")
            Path(scratch, "slowly").unlink()
            broken = job.final_loss()
        seconds, left = job.recovery_seconds(), processes_left(scratch)
        print("Seconds from a kill to the next step:", *(f"{s:.1f}" for s in seconds), flush=True)
        with contextlib.closing(Job([*options, "unbroken"], log)) as job:
            unbroken = job.final_loss()
    excess = broken / unbroken - 1
    print(
        f"Kills: {args.kills}, {[moment for moment, _ in kills].count('save')} of them in a save\n"
        f"Held-out loss after {steps} steps: {broken:.5f}, unbroken {unbroken:.5f}: {excess:+.2%}\n"
        f"From a kill to the next step: median {statistics.median(seconds):.1f} s, "
        f"longest {max(seconds):.1f} s\n"
        f"Processes left: {left}"
    )
    return 0 if abs(excess) < 0.01 and not left else 1


if __name__ == "__main__":
    sys.exit(main())
