"""Local steps as their definition states them, in plain optax on one device."""

import jax
import numpy as np
import optax


def cut(batch, parts):
    return [jax.tree.map(lambda x, i=i: np.split(x, parts)[i], batch) for i in range(parts)]


def mean(trees, weights=None):
    return jax.tree.map(lambda *xs: np.average(xs, 0, weights).astype(xs[0].dtype), *trees)


class Sites:
    """`step` takes a list with each site's batch, or None for a site that skips the step."""

    def __init__(self, loss_fn, optimizer, outer, every, params, count, reduce=mean):
        self.outer, self.every, self.reduce = outer, every, reduce
        self.shared, self.outer_state = params, outer.init(params)
        self.own, self.states = [params] * count, [optimizer.init(params)] * count
        self.steps, self.weights, self.losses = 0, np.zeros(count), []

        @jax.jit
        def local_step(params, state, batch):
            loss, grads = jax.value_and_grad(loss_fn)(params, batch)
            updates, state = optimizer.update(grads, state, params)
            return optax.apply_updates(params, updates), state, loss

        self.local_step = local_step

    def step(self, batches, weights=1):
        self.losses.append([np.nan] * len(batches))
        for i, batch in enumerate(batches):
            if batch is not None:
                result = self.local_step(self.own[i], self.states[i], batch)
                self.own[i], self.states[i], self.losses[-1][i] = result
        self.steps, self.weights = self.steps + 1, self.weights + weights
        if self.steps == self.every:
            self.end_round()

    def run(self, batches):
        for batch in batches:
            self.step(cut(batch, len(self.own)))
        return self

    def end_round(self):
        change = self.reduce([optax.tree.sub(self.shared, own) for own in self.own], self.weights)
        updates, self.outer_state = self.outer.update(change, self.outer_state, self.shared)
        self.shared = optax.apply_updates(self.shared, updates)
        self.own, self.steps, self.weights = [self.shared] * len(self.own), 0, 0 * self.weights

    def resize(self, count):
        self.own, self.states = [mean(self.own)] * count, [mean(self.states)] * count
        self.weights = np.full(count, self.weights.mean())
        return self
