"""Trains a digit classifier whose parameters and optimizer state are sharded over the devices.

Each device keeps a slice of every parameter. `bprop.all_gather` joins the slices for the forward
pass, and its backward rule hands each device the mean gradient of its own slice, so there is no
reducer. It needs scikit-learn.
"""

import functools
import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import numpy as np
import optax
from jax import Array
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from support import digits, options
from support.digits import Digits

from gradreduce import bprop

Params = list[dict[str, Any]]

WIDTHS = (64, 256, 256, 10)

optimizer = optax.adam(3e-3)


def init_params() -> Params:
    rng = np.random.default_rng(0)
    return [
        {
            "kernel": rng.standard_normal((inputs, outputs), np.float32) * math.sqrt(2 / inputs),
            "bias": np.zeros(outputs, np.float32),
        }
        for inputs, outputs in itertools.pairwise(WIDTHS)
    ]


def predict(params: Params, x: Array) -> Array:
    for layer in params[:-1]:
        x = jax.nn.gelu(x @ layer["kernel"] + layer["bias"])
    return x @ params[-1]["kernel"] + params[-1]["bias"]


def shard(params: Params, mesh: Mesh) -> Params:
    """Flattens and pads each leaf, so that any shape divides among any number of devices."""
    padded = jax.tree.map(lambda x: np.pad(x.ravel(), (0, -x.size % mesh.size)), params)
    return jax.device_put(padded, NamedSharding(mesh, P("data")))


def reshaped(flat: Params, like: Params) -> Params:
    """Undoes the flattening and the padding."""
    return jax.tree.map(lambda x, whole: x[: whole.size].reshape(whole.shape), flat, like)


def train(params: Params, batches: Iterable[Digits], mesh: Mesh) -> tuple[Params, Any]:
    """Returns the sharded parameters and optimizer state."""

    def loss_fn(slices: Params, batch: Digits) -> Array:
        whole = reshaped(bprop.all_gather(slices, "data", mean_flag=True), params)
        logits = predict(whole, batch.images)
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch.labels).mean()

    gradient = jax.shard_map(jax.grad(loss_fn), mesh=mesh, in_specs=P("data"), out_specs=P("data"))

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def step(shards: Params, opt_state: Any, batch: Digits) -> tuple[Params, Any]:
        # Adam works value by value, so each device updates its own slices and sends nothing.
        updates, opt_state = optimizer.update(gradient(shards, batch), opt_state, shards)
        return optax.apply_updates(shards, updates), opt_state

    shards = shard(params, mesh)
    state = shards, optimizer.init(shards)
    for batch in batches:
        # On a CPU, JAX 0.10 can deadlock when many steps are queued.
        state = jax.block_until_ready(step(*state, batch))
    return state


def main(argv: Sequence[str] | None = None) -> None:
    args = options.make_parser(__doc__, steps=300).parse_args(argv)
    options.use_several_cpu_devices()
    mesh = Mesh(np.array(jax.devices()), ("data",))
    training, held_out = digits.load()
    first = init_params()
    state = train(first, digits.batches(training, args.steps), mesh)
    last = reshaped(jax.device_get(state[0]), first)
    for name, params in {"Before": first, "After": last}.items():
        accuracy = digits.accuracy(predict(params, held_out.images), held_out)
        print(f"{name}: {accuracy:.1%} of held-out digits right")
    leaves = jax.tree.leaves(state)
    own = sum(x.addressable_shards[0].data.nbytes for x in leaves)
    print(
        f"Each of {mesh.size} devices keeps {own:,} of the {sum(x.nbytes for x in leaves):,} "
        f"bytes of parameters and optimizer state."
    )


if __name__ == "__main__":
    main()
