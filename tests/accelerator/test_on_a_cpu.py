"""Executes on a CPU the side of each platform choice that an accelerator would get.

Only the compiled Pallas kernels cannot run here. Their own tests interpret them.
"""

import jax
import numpy as np
import pytest
from compression import test_contract as contract
from compression import test_routes as routes
from image_losses import oracle
from image_losses.oracle import assert_is_gradient, noisy_pair, with_gradients
from jax._src.interpreters import mlir
from replicas import assert_close, mapped, normal, run_steps, several_devices

import gradreduce as gr
from gradreduce.core import backend
from gradreduce.image_losses import MSSSIM, SSIM, kernels

pytestmark = [
    several_devices,
    pytest.mark.slow,
    pytest.mark.skipif(jax.default_backend() != "cpu", reason="the accelerator runs its own side"),
]
# Under vmap nothing is sent, so only these modes reach the choice of collectives.
MODES = "pmap", "checked", "unchecked"


@pytest.fixture(autouse=True, scope="module")
def accelerators_lowerings():
    """Without a rule for the CPU, a primitive of ours is lowered as for any other platform."""
    rules, register = mlir._platform_specific_lowerings["cpu"], backend.mlir.register_lowering

    def is_ours(primitive):
        return getattr(primitive.impl, "__module__", None) == backend.__name__

    def register_unless_for_cpu(primitive, rule, platform=None, **options):
        if not (is_ours(primitive) and platform == "cpu"):
            register(primitive, rule, platform, **options)

    def forget_programs():
        kernels._operation.cache_clear()
        jax.clear_caches()

    with pytest.MonkeyPatch.context() as patch:
        for primitive in list(filter(is_ours, rules)):
            patch.delitem(rules, primitive)
        patch.setattr(backend.mlir, "register_lowering", register_unless_for_cpu)
        patch.setattr(backend.lax, "platform_dependent", lambda *args, default, **_: default(*args))
        forget_programs()
        yield
    forget_programs()


@pytest.fixture
def never_under_vmap(monkeypatch):
    def on_devices(reducer, grads, weights=None, mode="unchecked"):
        return run_steps(reducer, grads, weights, mode)

    monkeypatch.setattr(contract, "run_steps", on_devices)


def test_these_are_the_programs_that_cuda_gets():
    def work(x):
        reducer = gr.DistributedGradReducer(compression=lambda path, _: names[path[0].idx])
        grads = [x] * len(names)
        table = gr.RowTensor(np.arange(80) % 7, x, (9, 80)).to_dense()
        score = jax.grad(MSSSIM(filter_size=2, power_factors=(0.5, 0.5)).loss)(x, x * x)
        return reducer.update(grads, reducer.init(grads)), table, score

    def operations(platform):
        text = traced.lower(lowering_platforms=(platform,)).as_text()
        return sorted(word for word in text.split() if "hlo." in word)

    names = "bf16", "int2", "2bit", "topk"
    traced = mapped(work, "unchecked", 3).trace(normal(0, 3, 80, 80))
    assert operations("cpu") == operations("cuda")


@pytest.mark.parametrize("name", contract.COMPRESSORS)
def test_replicas_agree_and_nothing_is_lost(name):
    index = list(contract.COMPRESSORS).index(name)
    contract.test_replicas_agree_and_nothing_is_lost(name, (3, 2, 8)[index % 3], MODES[index // 5])


@pytest.mark.parametrize("name", ["fp16", "int4", "1bit", "2bit-auto", "topk", "powersgd"])
def test_awkward_leaves(name, never_under_vmap):
    contract.test_awkward_leaves(name)


@pytest.mark.parametrize("name", ["bf16", "int8"])
def test_accumulation_weights_and_masks(name, never_under_vmap):
    contract.test_composes_with_accumulation_weights_and_masks(name)


@pytest.mark.parametrize("name", ["int2", "2bit", "topk"])
def test_large_leaves(name):
    contract.test_large_leaves_which_are_updated_in_place(name, "checked")


@pytest.mark.parametrize(("compression", "scatters"), [("int8", True), ("fp16", False)])
def test_two_levels(compression, scatters):
    routes.test_replicas_agree_and_nothing_is_lost(compression, "host", scatters, True, 0.02)


def test_repeated_rows_are_added():
    ids, values = np.random.default_rng(0).integers(0, 11, 300), normal(1, 300, 5)
    expected = np.zeros((11, 5))  # The last row is for padding.
    np.add.at(expected, ids, values)
    found = jax.jit(lambda rows: rows.to_dense())(gr.RowTensor(ids, values, (10, 5)))
    assert_close(found, expected[:10], atol=1e-5)


@pytest.mark.parametrize("power_factors", [(1,), (0.2, 0.3, 0.5)])
def test_ssim_and_its_gradient(power_factors):
    x, y = noisy_pair((2, 21, 37))
    valid = np.random.default_rng(1).random(x.shape) > 0.005

    def reference(x):
        return oracle.masked_score(x, y, valid, power_factors=power_factors, filter_size=3)

    cell = SSIM(filter_size=3) if power_factors == (1,) else MSSSIM(None, power_factors, 3)
    score, gradient = with_gradients(cell)(np.where(valid, x, np.nan), y, mask=valid)
    assert score == pytest.approx(reference(x), abs=1e-6)
    assert_is_gradient(gradient, reference, x)
