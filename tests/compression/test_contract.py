"""What every compressor must do."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from replicas import COUNTS, MODES, agreed, assert_close, assert_same_bits, normal, run_steps
from user_compressors import RoundingWithResidual, ScaledInt8

import gradreduce as gr
from gradreduce.compression import TopK, TwoBit

Reducer = gr.DistributedGradReducer
STATELESS = {"none": "none", "fp16": "fp16", "bf16": "bf16", "custom": ScaledInt8}
WITH_FEEDBACK = {
    "int8": "int8",
    "int4": "int4",
    "int2": "int2",
    "2bit": TwoBit(1.5),
    "2bit-uneven": TwoBit(neg_threshold=-1.25, pos_threshold=2),
    "2bit-auto": TwoBit("auto"),
    "1bit": "1bit",
    "topk": TopK(0.1),
    "powersgd": "powersgd",
    "custom-stateful": RoundingWithResidual(),
}
COMPRESSORS = STATELESS | WITH_FEEDBACK
QUICK = {"fp16": 3, "custom": 2, "int2": 8, "2bit-auto": 3, "1bit": 2, "topk": 2, "powersgd": 2}
STEPS, SPOILT = 60, (3, 5)


def every_compressor(*quick):
    cases = [pytest.param(x, marks=() if x in quick else pytest.mark.slow) for x in COMPRESSORS]
    return pytest.mark.parametrize("name", cases)


def count_for(name):
    """Two replicas swap payloads and three share the rows out; families get one of each."""
    return 2 + list(COMPRESSORS).index(name) % 2


def gradients(count):
    """A steady signal under noise, with a NaN and an inf on one replica."""
    grads = 0.3 * normal(0, 1, 1, 37, 29) + 0.3 * normal(1, count, STEPS, 37, 29)
    grads[-1, SPOILT[0], 36, 28], grads[0, SPOILT[1], 1, 2] = np.nan, -np.inf
    return grads


def history(name, count, mode):
    return run_steps(Reducer(compression=COMPRESSORS[name]), gradients(count), mode=mode)[:2]


def residuals(states, key=""):
    entry = states.compressor.get(key)
    return None if entry is None else entry["residual"]


def settings():
    """Every pair of a compressor, a count and a mode. `make test` runs those in `QUICK`."""
    for offset, name in enumerate(COMPRESSORS):
        for index, count in enumerate(COUNTS):
            is_quick = count == QUICK.get(name)
            mode = MODES[(index + offset // 3 + offset) % len(MODES)]
            yield pytest.param(name, count, mode, marks=() if is_quick else pytest.mark.slow)


@pytest.mark.parametrize(("name", "count", "mode"), list(settings()))
def test_replicas_agree_and_nothing_is_lost(name, count, mode):
    reduced, states = history(name, count, mode)
    reduced = agreed(reduced)
    clean = np.delete(np.arange(STEPS), SPOILT)
    true_sum = gradients(count)[:, clean].astype(np.float64).mean(0).sum(0)
    for step in SPOILT:
        assert not np.isfinite(reduced[step]).all()
        before, after = (
            jax.tree.map(lambda x, step=s: x[:, step], states.compressor) for s in (step - 1, step)
        )
        assert_same_bits(after, before)
    if name in STATELESS:
        assert_close(reduced[clean].sum(0), true_sum, rtol=0.01, atol=0.1)
    else:
        left = residuals(states)[:, -1].mean(0)
        assert_close(reduced[clean].sum(0) + left, true_sum, atol=2e-4)
        assert np.linalg.norm(left) < 0.25 * np.linalg.norm(true_sum)


@every_compressor("bf16")
def test_awkward_leaves(name):
    count = count_for(name)
    grads = {
        "zero": np.zeros((count, 3, 24, 24), np.float32),
        "tiny": 1e-30 * normal(0, count, 3, 24, 24),
        "huge": 1e30 * normal(1, count, 3, 24, 24),
        "scalar": normal(2, count, 3),
        "empty": normal(3, count, 3, 0, 4),
        "odd": normal(4, count, 3, 4099),
        "bf16": normal(5, count, 3, 3, 7, 19).astype(jnp.bfloat16),
    }
    reduced, states, _ = run_steps(Reducer(compression=COMPRESSORS[name]), grads)
    reduced = agreed(reduced)
    assert not reduced["zero"].any()
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(states))
    for key, leaf in grads.items():
        assert (reduced[key].shape, reduced[key].dtype) == (leaf.shape[1:], leaf.dtype)
        left = residuals(states, f"['{key}']")
        total = reduced[key].astype(np.float64).sum(0) + (
            0 if left is None else left[:, -1].mean(0)
        )
        tolerance = 0.02 if left is None or key == "bf16" else 1e-5
        largest = np.abs(leaf.astype(np.float64)).max(initial=0)
        assert_close(total, leaf.astype(np.float64).mean(0).sum(0), 0, tolerance * largest)


@every_compressor("int8")
@pytest.mark.slow
def test_composes_with_accumulation_weights_and_masks(name):
    """Weighted windows reach the compressor as the plain gradients that they stand for."""
    grads = np.round(4096 * normal(0, 2, 6, 24, 24)) / 4096  # so that float32 adds them exactly
    weights = np.float32([[1, 3, 0, 0, 0, 0], [2, 2, 0, 0, 4, 4]])
    windows = (grads * weights[..., None, None]).reshape(2, 3, 2, 24, 24).sum(2)[:, [0, 2]] / 4
    grads[weights == 0] = np.nan
    options = {"compression": COMPRESSORS[name], "allreduce_filter": [True, False]}
    (shared, local), _, _ = run_steps(
        Reducer(accumulation_steps=2, **options), [grads, grads], weights, "checked"
    )
    (expected, _), _, _ = run_steps(Reducer(bucket_bytes=0, **options), [windows, windows])
    assert_close(agreed(shared)[[1, 5]], agreed(expected), atol=1e-5)
    assert not shared[:, [0, 2, 3, 4]].any()
    assert_close(local[:, 1], windows[:, 0])


@pytest.mark.parametrize(
    ("name", "mode"),
    [
        pytest.param(name, MODES[index % len(MODES)], marks=pytest.mark.slow if index else ())
        for index, name in enumerate(WITH_FEEDBACK)
    ],
)
@pytest.mark.slow
def test_large_leaves_which_are_updated_in_place(name, mode):
    count = 5 - count_for(name)
    grads = normal(0, count, 3, 401, 331)
    grads[0, 1, 200, 100] = np.nan
    reduced, states, _ = run_steps(Reducer(compression=COMPRESSORS[name]), grads, mode=mode)
    reduced, left = agreed(reduced), residuals(states)
    assert np.isnan(reduced[1]).any()
    assert_same_bits(left[:, 1], left[:, 0])
    assert_close(reduced[::2].sum(0) + left[:, 2].mean(0), grads[:, ::2].mean(0).sum(0), atol=1e-5)
