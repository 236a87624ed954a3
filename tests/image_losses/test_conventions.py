"""Other tools' scores by name, against a live scikit-image and float64 formulas."""

import dataclasses
import functools

import jax
import numpy as np
import pytest
from image_losses import oracle
from image_losses.oracle import assert_is_gradient, noisy_pair, with_gradients
from scipy import ndimage
from skimage.color import rgb2ycbcr
from skimage.metrics import peak_signal_noise_ratio, structural_similarity

from gradreduce.image_losses import MSSSIM, PSNR, SSIM, psnr, ssim, ssim_map

X, Y = noisy_pair((27, 33, 3))
A, B = (np.uint8(255 * image) for image in (X, Y))
GAUSSIAN = {"gaussian_weights": True, "use_sample_covariance": False}
RGB2GRAY = np.linalg.inv([[1, 0.956, 0.621], [1, -0.272, -0.647], [1, -1.106, 1.703]])[0]


def test_scikit_images_score_and_map():
    want, whole = structural_similarity(A, B, channel_axis=-1, full=True)
    assert SSIM(convention="skimage")(A, B) == pytest.approx(want, abs=1e-6)
    np.testing.assert_allclose(ssim_map(A, B, convention="skimage"), whole[3:-3, 3:-3], atol=1e-5)
    assert psnr(A, B, convention="skimage") == pytest.approx(peak_signal_noise_ratio(A, B))


@pytest.mark.slow
def test_scikit_images_other_windows_and_its_gradient():
    def reference(x):
        return structural_similarity(x, np.float64(Y), channel_axis=-1, data_range=1, win_size=11)

    score, gradient = with_gradients(SSIM(filter_size=11, convention="skimage"))(X, Y)
    assert score == pytest.approx(reference(np.float64(X)), abs=1e-6)
    assert_is_gradient(gradient, reference, X)


def test_a_convention_replaces_only_the_default_window():
    assert dataclasses.replace(SSIM(), convention="skimage").filter_size == 7
    assert SSIM(filter_size=11, convention="skimage").filter_size == 11


@pytest.mark.slow
@pytest.mark.parametrize(("shape", "factor"), [((384, 391), 2), ((641, 643), 3)])
def test_matlab_first_shrinks_a_large_image(shape, factor):
    def shrunk(image):
        # imfilter centres an even box half a pixel later than SciPy does.
        box = ndimage.uniform_filter(
            np.float64(image), factor, mode="reflect", origin=factor % 2 - 1
        )
        return box[None, ::factor, ::factor]

    x, y = noisy_pair(shape)
    want = oracle.ssim_map(shrunk(x), shrunk(y))[0]
    np.testing.assert_allclose(ssim_map(x, y, convention="matlab"), want, atol=1e-5)
    if factor == 3:
        score, gradient = with_gradients(SSIM(convention="matlab"))(x, y)
        assert score == pytest.approx(want.mean(), abs=1e-6)
        assert_is_gradient(gradient, lambda x: oracle.ssim(shrunk(x), shrunk(y)), x)


@pytest.mark.parametrize(("side", "positions"), [(383, 373), (384, 182), (639, 310), (640, 204)])
def test_matlab_rounds_its_factor_half_upwards(side, positions):
    image = jax.ShapeDtypeStruct((side, 1000), np.float32)
    local = jax.eval_shape(functools.partial(ssim_map, convention="matlab"), image, image)
    assert local.shape[0] == positions


@pytest.mark.slow
def test_matlabs_pyramid_repeats_an_odd_last_line():
    options = {"filter_size": 3, "power_factors": (0.2, 0.3, 0.5)}
    x, y = noisy_pair((2, 9, 27))  # Without its repeated lines, the last level would be too small.
    reference = functools.partial(oracle.masked_score, y=y, repeat_edge=True, **options)
    score, gradient = with_gradients(MSSSIM(convention="matlab", **options))(x, y)
    assert score == pytest.approx(reference(x), abs=1e-6)
    assert_is_gradient(gradient, reference, x)


def test_a_super_resolution_papers_scores():
    a, b = (np.round(rgb2ycbcr(image)[4:-4, 4:-4, 0]) for image in (A, B))
    want = peak_signal_noise_ratio(a, b, data_range=255)
    assert psnr(A, B, color="y", crop=4) == pytest.approx(want, abs=1e-5)
    want = structural_similarity(a, b, data_range=255, **GAUSSIAN)
    assert ssim(A, B, color="y", crop=4) == pytest.approx(want, abs=1e-6)


@pytest.mark.parametrize(("color", "dtype"), [("y", np.uint8), ("gray", np.uint16)])
def test_integer_pixels_round_as_they_do_in_float64(color, dtype):
    white = np.iinfo(dtype).max
    rgb = np.random.default_rng(0).integers(0, white + 1, (400_000, 1, 1, 3), dtype)
    exact = rgb2ycbcr(rgb)[..., 0] if color == "y" else rgb @ RGB2GRAY
    black = 16 if color == "y" else 0
    decibels = np.float64(psnr(rgb, 0 * rgb, color=color, data_format="NHWC"))
    is_clear = np.abs(exact % 1 - 0.5).ravel() > 1e-4 * (white > 255) + 1e-6
    got = np.round(black + white * 10 ** (-decibels / 20))
    np.testing.assert_array_equal(got[is_clear], np.round(exact).ravel()[is_clear])


@pytest.mark.parametrize("color", ["y", "gray"])
def test_float_pixels_are_not_rounded_and_keep_their_gradient(color):
    def loss(x):
        x, y = (np.float64(image)[2:-2, 2:-2] for image in (x, Y))
        x, y = (rgb2ycbcr(v)[..., 0] / 255 if color == "y" else v @ RGB2GRAY for v in (x, y))
        return -peak_signal_noise_ratio(x, y, data_range=1)

    value, gradient = with_gradients(PSNR(color=color, crop=2).loss)(X, Y)
    assert value == pytest.approx(loss(X), abs=1e-4)
    assert_is_gradient(gradient, loss, X)


def test_a_value_range_scores_as_the_same_images_from_0_to_1():
    x, y = (np.moveaxis(image, -1, 0) for image in (X, 1 - X))
    signed = functools.partial(ssim, 2 * x - 1, 2 * y - 1)
    assert signed(value_range=(-1, 1)) == pytest.approx(oracle.ssim(x, y), abs=1e-6)
    assert oracle.ssim(x, y) < -0.9 < 0.5 < oracle.ssim(2 * x - 1, 2 * y - 1, max_val=2)
    a, b = (np.int16(image) - 1000 for image in (A, B))
    assert psnr(a, b, value_range=(-1000, -745), color="y") == pytest.approx(psnr(A, B, color="y"))


@pytest.mark.parametrize("cell", [PSNR, pytest.param(SSIM, marks=pytest.mark.slow)])
def test_a_traced_range_has_its_own_derivative(cell):
    def reference(ends):
        x, y = (rgb2ycbcr((v - ends[0]) / (ends[1] - ends[0]))[None, ..., 0] / 255 for v in (X, Y))
        return (oracle.psnr if cell is PSNR else oracle.ssim)(x, y)

    metric = with_gradients(lambda ends: cell(value_range=ends, color="y")(X, Y))
    ends = np.array([-0.5, 1.5])
    score, gradient = metric(ends)
    assert score == pytest.approx(reference(ends), rel=1e-6)
    assert_is_gradient(gradient, reference, ends, 1e-3)
    assert np.isnan([metric(np.array(bad))[0] for bad in ([1.0, 1], [1.0, 0], [0, np.inf])]).all()


def test_each_image_can_bring_its_own_max_val():
    x, y = np.stack([A, A // 2]), np.stack([B, B // 2])
    scores = jax.jit(jax.vmap(lambda x, y: psnr(x, y, max_val=y.max())))(x, y)
    want = [oracle.psnr(a, b, float(b.max())) for a, b in zip(x, y, strict=True)]
    np.testing.assert_allclose(scores, want, rtol=1e-6)


@pytest.mark.parametrize("dtype", [np.int64, np.uint64])
def test_the_brightness_of_64_bit_integers_is_rounded_too(dtype):
    want = peak_signal_noise_ratio(*(rgb2ycbcr(x)[..., 0].round() for x in (A, B)), data_range=255)
    score = psnr(A.astype(dtype), B.astype(dtype), max_val=255, color="y")
    assert score == pytest.approx(want, abs=1e-4)


def test_basicsr_does_not_round_its_luma():
    a, b = (rgb2ycbcr(image)[4:-4, 4:-4, 0] for image in (A, B))
    options = {"color": "y", "crop": 4, "convention": "basicsr"}
    want = peak_signal_noise_ratio(a, b, data_range=255)
    assert psnr(A, B, **options) == PSNR(**options)(A, B) == pytest.approx(want, abs=1e-4)
    assert abs(psnr(A, B, color="y", crop=4) - want) > 1e-3
    want = structural_similarity(a, b, data_range=255, **GAUSSIAN)
    assert SSIM(**options)(A, B) == pytest.approx(want, abs=1e-6)
    assert ssim_map(A, B, **options).mean() == pytest.approx(want, abs=1e-6)
    with pytest.raises(ValueError, match="has no MS-SSIM"):
        MSSSIM(**options)
