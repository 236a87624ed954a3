"""Small training problems, and plain one-device training to compare with."""

import jax
import jax.numpy as jnp
import optax
from replicas import normal


def mlp_params():
    return {"hidden": 0.3 * normal(0, 20, 24), "bias": normal(1, 24), "out": 0.3 * normal(2, 24)}


def mlp_errors(params, batch):
    return (
        jnp.tanh(batch["x"] @ params["hidden"] + params["bias"]) @ params["out"] - batch["y"]
    ) ** 2


def mlp_loss(params, batch):
    return jnp.mean(mlp_errors(params, batch))


def mlp_batches(steps, size=24):
    return [{"x": normal(i, size, 20), "y": normal(100 + i, size)} for i in range(steps)]


def train_on_one_device(loss_fn, optimizer, params, batches):
    @jax.jit
    def step(params, state, batch):
        loss, grads = jax.value_and_grad(loss_fn)(params, batch)
        updates, state = optimizer.update(grads, state, params)
        return optax.apply_updates(params, updates), state, loss

    state, losses = optimizer.init(params), []
    for batch in batches:
        params, state, loss = step(params, state, batch)
        losses.append(loss)
    return params, losses


def train(step, state, batches):
    history = []
    for batch in batches:
        state, metrics = step(state, batch)
        history.append(jax.block_until_ready(metrics))
    return state, history
