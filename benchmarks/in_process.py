"""Uncompressed reduction in one process: its time beside `lax.pmean`, and its compile time.

python benchmarks/in_process.py [DEVICES]
"""

import sys
import time

import jax
import numpy as np

import gradreduce as gr
from gradreduce.cli._measure import (
    AXIS,
    describe_setup,
    median_ms,
    plain_mean,
    random_gradients,
    repeated_update,
)
from gradreduce.cli._shapes import PRESETS


def time_resnet() -> None:
    grads = random_gradients(PRESETS["resnet50"])
    contenders = {"pmean": plain_mean(grads)}
    contenders["reducer"] = repeated_update(gr.DistributedGradReducer(), grads)
    for kibibytes in (0, 16, 64, 256, 1024, 4096):
        reducer = gr.DistributedGradReducer(bucket_bytes=1024 * kibibytes)
        contenders[f"buckets of {kibibytes} KiB"] = repeated_update(reducer, grads)
    times = median_ms(contenders, rounds=21)
    for name, taken in times.items():
        print(f"{name:<22}{taken:8.1f} ms{taken / times['pmean']:7.2f}x the time of pmean")


def compile_seconds(leaves: int) -> float:
    grads = {f"w{i}": np.zeros((jax.device_count(), 8 + i % 97, 8), "f") for i in range(leaves)}
    start = time.perf_counter()
    jax.pmap(gr.DistributedGradReducer(), AXIS).lower(grads).compile()
    return time.perf_counter() - start


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", int(sys.argv[1]) if sys.argv[1:] else 2)
    print(describe_setup())
    time_resnet()
    _, small, large = map(compile_seconds, (100, 200, 2000))
    print(f"trace and compile: 200 leaves {small:.2f} s, 2,000 {large:.2f} s, {large / small:.1f}x")
