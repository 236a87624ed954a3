"""The compressors by themselves, on GPT-2's 148 gradients and eight replicas.

python benchmarks/compressors.py [time]     one replica's update with the wire taken out
python benchmarks/compressors.py compile    tracing and compiling it, on eight CPU devices
python benchmarks/compressors.py error      the median row's error on uneven gradients
"""

import argparse
import concurrent.futures
import time
from collections.abc import Callable
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

import gradreduce as gr
from gradreduce.cli._measure import describe_setup, median_ms
from gradreduce.cli._shapes import PRESETS
from gradreduce.core.axis import Axis

REPLICAS, PEER = 8, "add and scale"
hidden = lax.optimization_barrier


class NoWire(Axis):
    """Collectives that cost nothing, but that the compiler cannot see through."""

    spans_devices = True

    def index(self) -> Array:
        return hidden(jnp.int32(1))

    def sum(self, x: Array) -> Array:
        return hidden(x)

    max = all_to_all = sum

    def gather(self, x: Array) -> Array:
        return hidden(jnp.broadcast_to(hidden(x), (self.size, *x.shape)))


def add_and_scale(grads: list[Array], sums: list[Array]) -> tuple[Any, Any]:
    """The least that a compressor with a residual does: read both, and write both."""
    sums = [a + b for a, b in zip(grads, sums, strict=True)]
    return [x / REPLICAS for x in sums], sums


def time_updates(names: list[str]) -> None:
    grads = [jax.random.normal(jax.random.key(0), shape) for shape in PRESETS["gpt2"]]
    programs = {PEER: (add_and_scale, lambda grads: [jnp.zeros_like(x) for x in grads])}
    for name in names:
        reducer = gr.DistributedGradReducer(compression=name)
        programs[name] = reducer.update, reducer.init
    with mock.patch.object(Axis, "find", lambda _: NoWire(("data",), REPLICAS, frozenset())):
        lowered = [
            jax.jit(update, donate_argnums=1).lower(grads, jax.eval_shape(init, grads))
            for update, init in programs.values()
        ]
    with concurrent.futures.ThreadPoolExecutor() as pool:
        compiled = dict(zip(programs, pool.map(lambda x: x.compile(), lowered), strict=True))

    def repeated(name: str) -> Callable[[], Any]:
        state = programs[name][1](grads)

        def call() -> Any:
            nonlocal state
            reduced, state = compiled[name](grads, state)
            return reduced

        return call

    for name in names:
        peer, own = median_ms({PEER: repeated(PEER), name: repeated(name)}, rounds=9).values()
        print(f"{name:<10}{own:9.2f} ms{own / peer:6.1f}x an in-place {PEER}", flush=True)


def time_compiling(names: list[str]) -> None:
    grads = [jax.ShapeDtypeStruct((REPLICAS, *shape), jnp.float32) for shape in PRESETS["gpt2"]]
    jax.pmap(gr.DistributedGradReducer(), "data").lower(grads[0]).compile()  # loads the compiler
    plain = None
    for name in ["none", *names]:
        reducer = gr.DistributedGradReducer(compression=name)
        state = jax.eval_shape(jax.vmap(reducer.init), grads)
        jax.clear_caches()
        start = time.perf_counter()
        jax.pmap(reducer.update, "data", donate_argnums=1).lower(grads, state).compile()
        seconds = time.perf_counter() - start
        plain = plain or seconds
        print(f"{name:<10}{seconds:6.1f} s{seconds / plain:6.1f}x uncompressed", flush=True)


def measure_errors(names: list[str]) -> None:
    noise = np.random.default_rng(0).standard_normal((REPLICAS, 4096, 256), np.float32)
    falling = 1 / np.arange(1, 4097, dtype=np.float32)
    grads = np.stack([noise * falling[:, None], noise * falling[:256]], axis=1)
    for name in names:
        reducer = gr.DistributedGradReducer(compression=name)
        step = jax.vmap(lambda x, r=reducer: r.update(x, r.init(x))[0], axis_name="data")
        got, exact = jax.jit(step)(list(grads.swapaxes(0, 1))), grads.mean(0)
        errors = np.linalg.norm(np.stack(got)[:, 0] - exact, axis=2) / np.linalg.norm(exact, axis=2)
        rows, columns = np.median(errors, axis=1)
        print(f"{name:<10}{rows:7.1%} where rows fall off,{columns:7.1%} where columns do")


if __name__ == "__main__":
    sections = {"time": time_updates, "compile": time_compiling, "error": measure_errors}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("section", nargs="?", choices=sections, default="time")
    every = ["fp16", "bf16", "int8", "int4", "int2", "2bit", "1bit"]
    parser.add_argument("--compressors", nargs="+", default=every, metavar="NAME")
    options = parser.parse_args()
    if options.section == "compile":
        jax.config.update("jax_platforms", "cpu")
        jax.config.update("jax_num_cpu_devices", REPLICAS)
    print(describe_setup())
    sections[options.section](options.compressors)
