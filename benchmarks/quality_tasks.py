"""Two small problems on real data, for quality.py."""

import math
from collections.abc import Callable
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from sklearn.datasets import load_digits

Generator = np.random.Generator
cross_entropy = optax.softmax_cross_entropy_with_integer_labels


class Task(NamedTuple):
    steps: int
    optimizer: optax.GradientTransformation
    init: Callable[[Generator], Any]
    batch: Callable[[Generator], Any]
    loss: Callable[[Any, Any], jax.Array]
    score: Callable[[Any], jax.Array]  # on held-out data


def _weights(rng: Generator, inputs: int, outputs: int, gain: float = 1) -> np.ndarray:
    return rng.standard_normal((inputs, outputs), np.float32) * (gain / math.sqrt(inputs))


def digits(optimizer: str, steps: int = 1000, held_out: int = 500) -> Task:
    """A network with 128 hidden units on the UCI digits of E. Alpaydin and C. Kaynak."""
    images, labels = load_digits(return_X_y=True)
    order = np.random.default_rng(0).permutation(len(labels))
    images, labels = np.float32(images[order] / 16), np.int32(labels[order])

    def init(rng: Generator) -> Any:
        return [(_weights(rng, a, b), np.zeros(b, np.float32)) for a, b in ((64, 128), (128, 10))]

    def logits(params: Any, x: Any) -> jax.Array:
        (w1, b1), (w2, b2) = params
        return jax.nn.relu(x @ w1 + b1) @ w2 + b2

    def batch(rng: Generator) -> Any:
        chosen = rng.integers(held_out, len(labels), 64)
        return images[chosen], labels[chosen]

    def accuracy(params: Any) -> jax.Array:
        return 100 * jnp.mean(logits(params, images[:held_out]).argmax(-1) == labels[:held_out])

    optimizers = {
        "momentum": optax.sgd(optax.cosine_decay_schedule(0.1, steps), momentum=0.9),
        "adam": optax.adam(optax.cosine_decay_schedule(0.01, steps)),
    }
    return Task(
        steps,
        optimizers[optimizer],
        init,
        batch,
        lambda params, batch: cross_entropy(logits(params, batch[0]), batch[1]).mean(),
        accuracy,
    )


def _block_matrices(params: Any) -> Any:
    matrices = jax.tree.map(lambda _: optax.contrib.MuonDimensionNumbers(), params["blocks"])
    return dict.fromkeys(params) | {"blocks": matrices}


def text(
    optimizer: str,
    steps: int,
    width: int = 64,
    layers: int = 2,
    context: int = 32,
    rate: float | None = None,
    b1: float = 0.9,
    muon_beta: float = 0.95,
) -> Task:
    """A byte-level transformer on the Python language reference, every tenth page held out."""
    # Topics repeat each other's paragraphs, which would leak into the held-out part.
    paragraphs = dict.fromkeys(part for page in topics.values() for part in page.split("\n\n"))
    data = np.frombuffer("\n\n".join(paragraphs).encode(), np.uint8).astype(np.int32)
    pages = data[: len(data) // 2048 * 2048].reshape(-1, 2048)
    training, held_out = np.delete(pages, np.s_[::10], axis=0).ravel(), pages[::10].ravel()
    held_out = held_out[: len(held_out) // (context + 1) * (context + 1)].reshape(-1, context + 1)

    def init(rng: Generator) -> Any:
        shapes = {"qkv": (1, 3, 1), "mix": (1, 1, 0.5), "up": (1, 4, 1), "down": (4, 1, 0.5)}
        return {
            "bytes": 0.3 * rng.standard_normal((256, width), np.float32),
            "places": 0.3 * rng.standard_normal((context, width), np.float32),
            "blocks": [
                {k: _weights(rng, a * width, b * width, gain) for k, (a, b, gain) in shapes.items()}
                for _ in range(layers)
            ],
            "out": _weights(rng, width, 256, 0.5),
        }

    def loss(params: Any, windows: Any) -> jax.Array:
        x = params["bytes"][windows[:, :-1]] + params["places"]
        for block in params["blocks"]:
            heads = (jax.nn.standardize(x) @ block["qkv"]).reshape(*x.shape[:2], 12, -1)
            attended = jax.nn.dot_product_attention(*jnp.split(heads, 3, axis=2), is_causal=True)
            x += attended.reshape(x.shape) @ block["mix"]
            x += jax.nn.relu(jax.nn.standardize(x) @ block["up"]) @ block["down"]
        return cross_entropy(jax.nn.standardize(x) @ params["out"], windows[:, 1:]).mean()

    def batch(rng: Generator) -> Any:
        return training[rng.integers(0, len(training) - context, (16, 1)) + np.arange(context + 1)]

    def schedule(peak: float) -> optax.Schedule:
        return optax.warmup_cosine_decay_schedule(0, rate or peak, steps // 20, steps)

    optimizers = {
        "momentum": optax.chain(optax.clip_by_global_norm(1), optax.sgd(schedule(0.7), 0.5)),
        "adam": optax.chain(
            optax.clip_by_global_norm(1), optax.adamw(schedule(6e-3), b1, 0.99, weight_decay=0.01)
        ),
        # Muon steps the blocks' matrices, and Adam all else.
        "muon": optax.chain(
            optax.clip_by_global_norm(1),
            optax.contrib.muon(
                schedule(6e-3),
                beta=muon_beta,
                adam_b1=b1,
                adam_b2=0.99,
                consistent_rms=0.2,
                muon_weight_dimension_numbers=_block_matrices,
            ),
        ),
    }
    return Task(steps, optimizers[optimizer], init, batch, loss, lambda p: loss(p, held_out))
