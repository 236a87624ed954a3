"""Times what `gr.stop_requested()` and `gr.together` add to a step.

    gradreduce run -np 2 --cpu-devices 1 benchmarks/stopping.py

The loops take turns. The step is tiny, so that it hides none of their cost.
"""

import statistics
import time
from collections.abc import Callable, Iterable

import jax
import jax.numpy as jnp
import numpy as np
import optax

import gradreduce as gr

STEPS, ROUNDS = 200, 9
LOOPS = {
    "plain": (iter, bool),
    "gr.stop_requested()": (iter, gr.stop_requested),
    "gr.together": (gr.together, bool),
    "both": (gr.together, gr.stop_requested),
}


def main() -> None:
    gr.init()
    step = gr.TrainStep(lambda w, x: jnp.mean((x @ w - 1) ** 2), optax.adam(1e-3))
    state = step.init(np.zeros((64, 64), np.float32))
    batches = [np.ones((16 * jax.local_device_count(), 64), np.float32)] * STEPS

    def milliseconds(wrap: Callable[..., Iterable[np.ndarray]], ask: Callable[[], bool]) -> float:
        nonlocal state
        gr.barrier()
        start = time.perf_counter()
        for batch in wrap(batches):
            state, _ = step(state, batch)
            ask()
        jax.block_until_ready(state)
        return (time.perf_counter() - start) / STEPS * 1e3

    rounds = [[milliseconds(*loop) for loop in LOOPS.values()] for _ in range(ROUNDS)]
    medians = [statistics.median(times) for times in zip(*rounds, strict=True)]
    if gr.rank() == 0:
        for name, median in zip(LOOPS, medians, strict=True):
            print(f"{name:20} {median:6.2f} ms a step  {median - medians[0]:+.2f}")


if __name__ == "__main__":
    main()
