"""Whole training steps: beside plain jit, their memory, sparse embeddings, and loss scaling.

python benchmarks/training.py [step] [temporaries] [jit] [memory] [sparse] [loss-scale]
"""

import functools
import itertools
import multiprocessing
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import gradreduce as gr
from gradreduce.cli._measure import describe_setup, median_ms

REPLICAS, IDS, WIDTH = 2, 4096, 64


def repeated(step: Callable[..., Any], state: Any, batch: Any) -> Callable[[], Any]:
    def call() -> Any:
        nonlocal state
        state, _ = step(state, batch)
        return state

    return call


def embedding_steps(rows: int, dense: bool) -> Callable[[], Any]:
    params = {"table": np.full((rows, WIDTH), 0.1, np.float32)}
    ids = np.random.default_rng(0).integers(0, rows, REPLICAS * IDS, np.int32)
    if not dense:
        step = gr.TrainStep(
            lambda params, ids: jnp.mean(gr.embedding_lookup(params["table"], ids) ** 2),
            gr.rowwise_sgd(0.1),
            rows=lambda ids: {"table": ids},
        )
        return repeated(step, step.init(params), ids)

    def by_hand(table: jax.Array, ids: jax.Array) -> tuple[jax.Array, jax.Array]:
        loss, grad = jax.value_and_grad(lambda table: jnp.mean(table[ids] ** 2))(table)
        return table - 0.1 * jax.lax.pmean(grad, "data"), loss

    mapped = jax.pmap(by_hand, "data", donate_argnums=0)
    return repeated(mapped, gr.replicate(params["table"]), ids.reshape(REPLICAS, IDS))


def time_sparse() -> None:
    contenders = {
        "dense pmean, 1,000,000 rows": embedding_steps(10**6, dense=True),
        "RowTensor, 1,000,000 rows": embedding_steps(10**6, dense=False),
        "RowTensor, 10,000,000 rows": embedding_steps(10**7, dense=False),
    }
    # One after the other: unmapping the dense step's buffers would be charged to the next step.
    times = {name: median_ms({name: step})[name] for name, step in contenders.items()}
    for name, taken in times.items():
        print(f"{name:<30}{taken:8.2f} ms{next(iter(times.values())) / taken:7.1f}x as fast")


def loss(layers: list[jax.Array], x: jax.Array) -> jax.Array:
    for layer in layers:
        x = jnp.tanh(x @ layer)
    return jnp.mean(x**2)


def jitted_steps(gradient: Callable[..., Any], params: Any, batch: Any) -> Callable[[], Any]:
    optimizer = optax.adam(1e-4)
    state = jax.tree.map(jnp.copy, (params, optimizer.init(params)))
    shardings = jax.tree.map(lambda x: x.sharding, state)

    @functools.partial(jax.jit, donate_argnums=0, out_shardings=(shardings, None))
    def step(state: Any, batch: Any) -> Any:
        value, grads = gradient(state[0], batch)
        updates, opt_state = optimizer.update(grads, state[1])
        return (optax.apply_updates(state[0], updates), opt_state), value

    return repeated(step, state, batch)


def time_jit() -> None:
    rng = np.random.default_rng(0)
    layers = list(rng.standard_normal((8, 1024, 1024), np.float32) / 32)
    ours = gr.value_and_grad(loss, gr.DistributedGradReducer())
    with jax.set_mesh(Mesh(np.array(jax.devices()), ("data",))):
        for name, spec in {"replicated": P(), "FSDP": P("data")}.items():
            for size in (32, 256):
                x = rng.standard_normal((REPLICAS * size, 1024), np.float32)
                arguments = jax.device_put(layers, spec), jax.device_put(x, P("data"))
                gradients = {"plain": jax.value_and_grad(loss), "ours": ours}
                steps = {key: jitted_steps(x, *arguments) for key, x in gradients.items()}
                plain, reduced = median_ms(steps).values()
                print(
                    f"{name}, {size} examples a replica: plain jit {plain:.1f} ms, "
                    f"gr.value_and_grad {reduced:.1f} ms, {reduced / plain:.2f}x"
                )


def transformer_loss(layers: list[dict[str, jax.Array]], x: jax.Array) -> jax.Array:
    for layer in layers:
        heads = (jax.nn.standardize(x) @ layer["qkv"]).reshape(*x.shape[:2], 12, -1)
        attended = jax.nn.dot_product_attention(*jnp.split(heads, 3, 2), is_causal=True)
        x += attended.reshape(x.shape) @ layer["mix"]
        x += jax.nn.relu(jax.nn.standardize(x) @ layer["up"]) @ layer["down"]
    return jnp.mean(x**2)


def plain_step(gradient: Callable[..., Any], optimizer: Any, params: Any) -> tuple[Any, Any]:
    """A step under plain jit that reports what `TrainStep` does, and its first state."""
    state = jax.tree.map(jnp.copy, (params, optimizer.init(params)))

    @functools.partial(jax.jit, donate_argnums=0)
    def step(state: Any, batch: Any) -> Any:
        value, grads = gradient(state[0], batch)
        updates, opt_state = optimizer.update(grads, state[1], state[0])
        return (optax.apply_updates(state[0], updates), opt_state), (value, optax.tree.norm(grads))

    return step, state


def time_step() -> None:
    """Both sides get the batch from the host, and wait for each step."""
    rng = np.random.default_rng(0)
    shapes = {"qkv": (256, 768), "mix": (256, 256), "up": (256, 1024), "down": (1024, 256)}
    layers = [
        {name: rng.standard_normal(shape, np.float32) / 32 for name, shape in shapes.items()}
        for _ in range(4)
    ]
    optimizers = {
        "Adam": optax.adam(1e-3),
        "clipped AdamW": optax.chain(optax.clip_by_global_norm(1), optax.adamw(1e-3)),
    }
    for count, (name, optimizer) in itertools.product((1, 2), optimizers.items()):
        mesh = Mesh(np.array(jax.devices()[:count]), ("data",))
        batch = rng.standard_normal((4 * count, 64, 256), np.float32)
        params = jax.device_put(layers, NamedSharding(mesh, P()))
        jitted, first = plain_step(jax.value_and_grad(transformer_loss), optimizer, params)

        def plain(state: Any, batch: Any, step: Any = jitted, mesh: Mesh = mesh) -> Any:
            return step(state, jax.device_put(batch, NamedSharding(mesh, P("data"))))

        ours = gr.TrainStep(transformer_loss, optimizer, mesh=mesh)
        steps = {
            "plain": repeated(plain, first, batch),
            "ours": repeated(ours, ours.init(layers), batch),
        }
        theirs, own = median_ms(steps, rounds=80).values()
        print(
            f"{name} on {count} device{'s' * (count > 1)}: plain jit {theirs:.1f} ms, "
            f"TrainStep {own:.1f} ms, {own / theirs:.2f}x"
        )


def scanned_loss(layers: jax.Array, x: jax.Array) -> jax.Array:
    layer = jax.checkpoint(lambda h, weights: (h + jnp.tanh(h @ weights), None))
    return jnp.mean(jax.lax.scan(layer, x, layers)[0] ** 2)


def temporaries_on_eight_devices() -> None:
    jax.config.update("jax_num_cpu_devices", 8)
    adam, rng = optax.adam(1e-3), np.random.default_rng(0)
    layers = rng.standard_normal((32, 512, 512), np.float32) / 512

    def copies(step: Any, state: Any, batch: Any) -> float:
        memory = step.lower(state, batch).compile().memory_analysis()
        return memory.temp_size_in_bytes / layers.nbytes

    for shape, axis, compression in [
        ((8, 1), "data", "none"),
        ((8, 1), "data", "bf16"),
        ((8, 1), "data", "int4"),
        ((2, 4), "fsdp", "none"),
        ((2, 4), "fsdp", "int4"),
    ]:
        reducer = gr.DistributedGradReducer(compression=compression)
        with jax.set_mesh(jax.make_mesh(shape, ("data", "fsdp"), (AxisType.Auto,) * 2)):
            params = jax.device_put(layers, P(None, axis))
            batch = jax.device_put(np.ones((64, 512), np.float32), P(("data", "fsdp")))
            plain = copies(*plain_step(jax.value_and_grad(scanned_loss), adam, params), batch)
            step = gr.TrainStep(scanned_loss, adam, reducer)
            found = {"TrainStep": copies(step, step.init(params), batch)}
            if compression != "int4":
                gradient = gr.value_and_grad(scanned_loss, reducer)
                found["gr.value_and_grad"] = copies(*plain_step(gradient, adam, params), batch)
        ours = ", ".join(f"{name} {x:.2f} ({x / plain:.2f}x)" for name, x in found.items())
        print(f"{compression}, over {axis} of {shape}: plain jit {plain:.2f} copies, {ours}")


def in_own_process(function: Callable[..., None], *args: Any) -> None:
    process = multiprocessing.get_context("spawn").Process(target=function, args=args)
    process.start()
    process.join()


def memory_of(name: str, spec: P, shard_optimizer: bool) -> None:
    """In a process of its own, as the heap of an earlier case would hide the peak."""

    def resident(field: str) -> int:
        found = re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())
        return 1024 * int(found[1])

    jax.config.update("jax_num_cpu_devices", 4)
    mesh = Mesh(np.array(jax.devices()), ("data",))
    make = jax.jit(lambda: jnp.ones((2048, 2048)), out_shardings=NamedSharding(mesh, spec))
    layers = jax.block_until_ready([make() for _ in range(8)])
    step = gr.TrainStep(loss, optax.adam(1e-4), mesh=mesh, shard_optimizer=shard_optimizer)
    before = resident("VmRSS")
    leaves = jax.tree.leaves(jax.block_until_ready(step.init(layers)))
    peak, held = resident("VmHWM") - before, sum(x.addressable_data(0).nbytes for x in leaves)
    print(
        f"{name}: {held / sum(x.nbytes for x in layers):.2f} copies of the model on a device, "
        f"and a peak in init of {peak / (held * mesh.size):.2f} times the state"
    )


def measure_memory() -> None:
    cases = [("replicated", P(), False), ("shard_optimizer", P(), True), ("FSDP", P("data"), False)]
    for case in cases:
        in_own_process(memory_of, *case)


def time_loss_scale() -> None:
    rng = np.random.default_rng(0)
    layers = list(rng.standard_normal((8, 1024, 1024), np.float32) / 32)
    for compression in ("none", "2bit"):
        reducer = gr.DistributedGradReducer(compression=compression)
        for size in (8, 256):
            batch = rng.standard_normal((REPLICAS * size, 1024), np.float32)
            contenders = {}
            for scale in (None, "dynamic"):
                step = gr.TrainStep(loss, optax.adam(1e-4), reducer, loss_scale=scale)
                contenders[str(scale)] = repeated(step, step.init(layers), batch)
            plain, scaled = median_ms(contenders).values()
            print(
                f"{compression}, {size} examples a replica: {plain:.1f} ms, "
                f"with a loss scale {scaled:.1f} ms, {scaled / plain:.2f}x"
            )


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", REPLICAS)
    print(describe_setup())
    sections = {
        "step": time_step,
        "temporaries": functools.partial(in_own_process, temporaries_on_eight_devices),
        "jit": time_jit,
        "memory": measure_memory,
        "sparse": time_sparse,
        "loss-scale": time_loss_scale,
    }
    for section in sys.argv[1:] or sections:
        sections[section]()
