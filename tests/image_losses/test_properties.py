"""What holds for every pair of images, and what makes the losses safe to train on."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st
from image_losses import oracle

from gradreduce.image_losses import MSSSIM, PSNR, SSIM, ssim_map

SHAPE = (1, 3, 19, 24)
SMALL_MSSSIM = MSSSIM(power_factors=(0.4, 0.6), filter_size=3)
SIMILARITIES = {"ssim": SSIM(), "ms_ssim": SMALL_MSSSIM}
CELLS = {"psnr": PSNR(), **SIMILARITIES}
X, Y = oracle.noisy_pair(SHAPE)
UNRELATED = oracle.noisy_pair(SHAPE, seed=1)[0]
ZERO = np.zeros(SHAPE, np.float32)


@st.composite
def pairs(draw):
    rng = np.random.default_rng(draw(st.integers(0, 2**16)))
    scale = draw(st.sampled_from([0, 1e-40, 1e-20, 1e-4, 1, 255, 1e20, 1e38]))
    offset = draw(st.sampled_from([0, 0.5, 1, -1, 100]))
    x = scale * rng.random(SHAPE)
    y = draw(st.sampled_from([1, -1, 0, 0.5])) * x
    y += draw(st.sampled_from([0, 1e-7, 0.1, 1])) * scale * rng.random(SHAPE)
    sign = draw(st.sampled_from([1, -1]))
    return jnp.float32(x + offset), jnp.float32(y + sign * offset)


@functools.cache
def loss_and_gradients(cell):
    return jax.jit(jax.value_and_grad(cell.loss, (0, 1)))


@pytest.mark.parametrize("name", CELLS)
@given(pair=pairs())
@pytest.mark.slow
def test_symmetric(name, pair):
    x, y = pair
    np.testing.assert_array_equal(CELLS[name](x, y), CELLS[name](y, x))


@given(pair=pairs())
def test_never_above_one(pair):
    assert -1 - 1e-6 <= SSIM()(*pair)[0] <= 1
    assert 0 <= SMALL_MSSSIM(*pair)[0] <= 1
    assert np.max(np.asarray(ssim_map(*pair))) <= 1


@given(pair=pairs(), max_val=st.sampled_from([1, 0.7, 255]))
def test_equal_images_score_exactly_one(pair, max_val):
    x = pair[0]
    assert SSIM(max_val)(x, x) == 1
    assert MSSSIM(max_val, (0.4, 0.6), 3)(x, x) == 1
    assert (np.asarray(ssim_map(x, x, max_val=max_val)) == 1).all()
    assert PSNR(max_val)(x, x) == np.inf


@pytest.mark.parametrize("name", ["psnr", "ssim", pytest.param("ms_ssim", marks=pytest.mark.slow)])
@given(pair=pairs())
def test_unchanged_by_layout(name, pair):
    last = [np.moveaxis(image, 1, -1) for image in pair]
    tolerance = 1e-4 if name == "psnr" else 1e-6  # Sums run in another order.
    np.testing.assert_allclose(
        CELLS[name](*map(jnp.asarray, last)), CELLS[name](*pair), rtol=1e-6, atol=tolerance
    )


@pytest.mark.parametrize("name", CELLS)
@given(pair=pairs())
@pytest.mark.slow
def test_loss_and_gradients_are_finite(name, pair):
    for value in jax.tree.leaves(loss_and_gradients(CELLS[name])(*pair)):
        assert np.isfinite(value).all()


@pytest.mark.parametrize("name", CELLS)
@pytest.mark.parametrize(
    ("x", "y"),
    [
        pytest.param(ZERO + 0.3, ZERO + 0.8, id="flat"),
        pytest.param(ZERO, X, id="black"),
        pytest.param(X, 1 - X, id="anti-correlated"),
        pytest.param(X, UNRELATED, id="unrelated"),
        pytest.param(1e-10 * X, 1e-10 * Y, id="tiny"),
        pytest.param(1e20 * X, 1e20 * Y, id="huge"),
        pytest.param(np.where(X > 0.99, np.float32(1e25), X), Y, id="outliers"),
    ],
)
def test_loss_has_a_gradient_wherever_images_differ(name, x, y):
    for gradient in loss_and_gradients(CELLS[name])(x, y)[1]:
        assert np.isfinite(gradient).all()
        assert np.any(gradient)


@pytest.mark.parametrize(("name", "least"), [("psnr", -120), ("ssim", 0), ("ms_ssim", 0)])
@pytest.mark.parametrize("x", [X, ZERO], ids=["noise", "black"])
def test_equal_images_are_the_losses_minimum(name, least, x):
    loss, gradients = loss_and_gradients(CELLS[name])(x, x)
    assert loss == pytest.approx(least, rel=1e-6)
    assert not np.any(gradients)


@pytest.mark.parametrize("name", CELLS)
def test_loss_follows_the_score(name):
    want = {
        "psnr": -oracle.psnr(X, Y),
        "ssim": 1 - oracle.ssim(X, Y),
        "ms_ssim": 1 - oracle.ms_ssim(X, Y, (0.4, 0.6), filter_size=3),
    }
    loss, _ = loss_and_gradients(CELLS[name])(X, Y)
    assert loss.shape == ()
    np.testing.assert_allclose(loss, want[name].mean(), rtol=1e-5)


def test_ms_ssim_loss_trains_out_of_a_score_of_zero():
    x, optimizer = jnp.asarray(1 - X), optax.adam(0.05)
    assert SMALL_MSSSIM(x, X) == 0
    state, update = optimizer.init(x), jax.jit(optimizer.update)
    for _ in range(100):
        change, state = update(loss_and_gradients(SMALL_MSSSIM)(x, X)[1][0], state)
        x += change
    assert SMALL_MSSSIM(x, X) > 0.95


@pytest.mark.parametrize("name", CELLS)
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_pixel_that_is_not_finite_is_never_hidden(name, bad):
    x = X.copy()
    x[0, 1, 7, 9] = bad
    assert not np.isfinite(CELLS[name](jnp.asarray(x), jnp.asarray(Y))).any()
    assert not np.isfinite(loss_and_gradients(CELLS[name])(x, Y)[0])


def test_a_nan_marks_only_its_own_windows_in_the_map():
    x = X.copy()
    x[0, 0, 0, 0] = np.nan
    assert np.argwhere(np.isnan(ssim_map(x, Y))).tolist() == [[0, 0, 0, 0]]


@pytest.mark.slow
def test_default_ms_ssim_on_opposite_and_unrelated_images():
    x, other = (oracle.noisy_pair((190, 190), seed)[0] for seed in (0, 1))
    score, gradient = jax.value_and_grad(MSSSIM())(x, 1 - x)
    assert score == 0
    assert np.isfinite(gradient).all()
    for y in (1 - x, other):
        loss, (gradient, _) = loss_and_gradients(MSSSIM())(x, y)
        assert np.isfinite(loss)
        assert np.isfinite(gradient).all()
        assert np.any(gradient)
