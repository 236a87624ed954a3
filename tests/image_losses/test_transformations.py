"""The same scores and gradients under every JAX transformation."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from image_losses import oracle
from image_losses.oracle import assert_close_to_peak
from jax.sharding import AxisType, NamedSharding, PartitionSpec

from gradreduce.image_losses import MSSSIM, PSNR, SSIM, ssim, ssim_map

# Each image is larger than a tile, so that the loop over tiles is transformed too.
X, Y = oracle.noisy_pair((2, 3, 161, 170))
PYRAMID = {"filter_size": 3, "power_factors": (0.4, 0.6)}
METRICS = {
    "psnr": (PSNR(), oracle.psnr, {}),
    "ssim": (SSIM(filter_size=3), oracle.ssim, {"filter_size": 3}),
    "ms_ssim": (MSSSIM(**PYRAMID), oracle.ms_ssim, PYRAMID),
    "ssim_map": (
        lambda x, y: ssim_map(x, y, filter_size=3).mean((-3, -2, -1)),
        oracle.ssim,
        {"filter_size": 3},
    ),
}
SPLIT, WHOLE = PartitionSpec("data"), PartitionSpec()
every_metric = pytest.mark.parametrize(
    "name",
    [name if name == "ssim" else pytest.param(name, marks=pytest.mark.slow) for name in METRICS],
)


def mesh(axis_type=AxisType.Auto):
    if jax.device_count() < 2:
        pytest.skip("Needs two devices.")
    return jax.make_mesh((2,), ("data",), axis_types=(axis_type,))


def gradients(name, argnums=(0, 1)):
    return jax.grad(lambda x, y: METRICS[name][0](x, y).sum(), argnums)


@functools.cache
def expected(name):
    _, reference, options = METRICS[name]
    return oracle.gradients(reference, X, Y, **options)


@every_metric
@pytest.mark.parametrize(
    "transform",
    [
        pytest.param(lambda f: jax.jit(jax.vmap(f)), id="vmap"),
        pytest.param(
            lambda f: jax.pmap(f, devices=list(mesh().devices)), id="pmap", marks=pytest.mark.slow
        ),
        pytest.param(
            lambda f: jax.jit(
                jax.shard_map(f, mesh=mesh(), in_specs=SPLIT, out_specs=SPLIT, check_vma=False)
            ),
            id="unchecked shard_map",
            marks=pytest.mark.slow,
        ),
        pytest.param(
            lambda f: jax.jit(lambda x, y: jax.lax.map(lambda pair: f(*pair), (x, y))),
            id="scan",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_gradients_of_both_images_when_mapped(name, transform):
    assert_close_to_peak(transform(gradients(name))(X, Y), expected(name))


@every_metric
@pytest.mark.parametrize("shared", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_checked_shard_map_with_one_replicated_image(name, shared):
    specs = (SPLIT, WHOLE) if shared else (WHOLE, SPLIT)
    mapped = jax.shard_map(gradients(name), mesh=mesh(), in_specs=specs, out_specs=specs)
    images = [X, Y]
    images[shared] = images[shared][:1]
    _, reference, options = METRICS[name]
    for got, want in zip(
        jax.jit(mapped)(*images), oracle.gradients(reference, *images, **options), strict=True
    ):
        assert_close_to_peak(got, want)


@pytest.mark.slow
@every_metric
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_a_sharded_batch_is_scored_where_it_lies(name, axis_type):
    x, y = jax.device_put((X, Y), NamedSharding(mesh(axis_type), SPLIT))
    with jax.set_mesh(mesh(axis_type)):
        compiled = jax.jit(gradients(name, 0)).lower(x, y).compile()
        both_sharded, one_sharded = compiled(x, y), jax.jit(gradients(name, 0))(x, Y)
    assert_close_to_peak(both_sharded, expected(name)[0])
    assert_close_to_peak(one_sharded, expected(name)[0])
    assert "all-gather" not in compiled.as_text()


@pytest.mark.slow
@every_metric
def test_second_image_alone_under_remat(name):
    total = jax.checkpoint(lambda y: METRICS[name][0](X, y).sum())
    assert_close_to_peak(jax.jit(jax.grad(total))(Y), expected(name)[1])


@pytest.mark.slow
@every_metric
def test_forward_mode(name):
    directions = [np.float32(np.sign(gradient)) for gradient in expected(name)]
    _, change = jax.jvp(METRICS[name][0], (X, Y), tuple(directions))
    np.testing.assert_allclose(change, np.abs(expected(name)).sum((0, 2, 3, 4)), rtol=1e-4)


@pytest.mark.slow
@every_metric
def test_second_derivatives(name):
    _, reference, options = METRICS[name]
    direction, step = Y - np.float32(0.5), 1e-6
    ahead, behind = (
        oracle.gradients(reference, X + sign * step * np.float64(direction), Y, **options)[0]
        for sign in (1, -1)
    )
    want = (ahead - behind) / (2 * step)
    first = gradients(name, 0)
    forward = jax.jit(lambda x, y: jax.jvp(lambda x: first(x, y), (x,), (direction,))[1])
    reverse = jax.jit(jax.grad(lambda x, y: jnp.vdot(first(x, y), direction)))
    assert_close_to_peak(forward(X, Y), want, 1e-3)
    assert_close_to_peak(reverse(X, Y), want, 1e-3)


@pytest.mark.slow
@every_metric
def test_strict_promotion_rules(name):
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        got = jax.jit(gradients(name))(X, Y)
    assert_close_to_peak(got, expected(name))


@pytest.mark.parametrize("platform", ["cuda", pytest.param("tpu", marks=pytest.mark.slow)])
def test_accelerators_get_no_loop_and_no_operation_of_reduced_precision(platform):
    traced = jax.jit(gradients("ssim")).trace(X, Y)
    program, on_cpu = (
        traced.lower(lowering_platforms=(name,)).as_text(debug_info=True)
        for name in (platform, "cpu")
    )
    assert "branch_as_fence" in on_cpu and "branch_as_fence" not in program
    assert "optimization_barrier" in program
    for operation in ("while", "scatter", "dynamic_slice", "convolution", "dot_general"):
        assert f"stablehlo.{operation}" not in program


@pytest.mark.slow
@every_metric
def test_the_accelerators_path_gives_the_same_gradients(name, monkeypatch):
    monkeypatch.setattr(jax.lax, "platform_dependent", lambda cpu, default: default())
    jax.clear_caches()
    try:
        got = jax.jit(gradients(name))(X, Y)
    finally:
        jax.clear_caches()
    assert_close_to_peak(got, expected(name))


def test_a_cell_can_be_an_argument_of_a_jitted_function():
    scores = jax.jit(lambda cell, x, y: cell(x, y))(PSNR(), X, Y)
    np.testing.assert_allclose(scores, oracle.psnr(X, Y), rtol=1e-6)


def test_an_eager_call_compiles_once_whatever_max_val_is(caplog):
    x, y = X[0, 0, :9, :7], Y[0, 0, :9, :7]
    with jax.log_compiles():
        for max_val in (None, 1, 2.5):
            ssim(x, y, max_val=max_val, filter_size=2)
    assert sum("Compiling" in message for message in caplog.messages) == 1
