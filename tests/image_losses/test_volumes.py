"""Volumes have a 3-D window; videos are scored frame by frame."""

import functools

import jax
import numpy as np
import pytest
from image_losses import oracle
from image_losses.oracle import assert_is_gradient, noisy_pair, with_gradients
from skimage.metrics import structural_similarity

from gradreduce.image_losses import MSSSIM, SSIM, psnr, ssim, ssim_map


def test_a_volume_scores_as_in_scikit_image():
    x, y = noisy_pair((13, 15, 18, 2))
    options = {"channel_axis": -1, "data_range": 1, "full": True}
    want, whole = structural_similarity(np.float64(x), np.float64(y), **options)
    got = ssim_map(x, y, data_format="NDHWC", convention="skimage")
    np.testing.assert_allclose(got, whole[3:-3, 3:-3, 3:-3], atol=1e-5)
    assert got.mean() == pytest.approx(want, abs=1e-6)


@pytest.mark.slow
def test_a_volume_of_several_tiles_with_a_gaussian_window():
    def reference(x):
        options = {"gaussian_weights": True, "use_sample_covariance": False, "data_range": 1}
        return structural_similarity(np.float64(x), np.float64(y), **options)

    x, y = noisy_pair((31, 77, 141))
    score, gradient = with_gradients(SSIM(data_format="DHW"))(x, y)
    assert score == pytest.approx(reference(x), abs=1e-6)
    assert_is_gradient(gradient, reference, x)


@pytest.mark.slow
def test_a_masked_pyramid_of_volumes():
    options = {"filter_size": 2, "power_factors": (0.2, 0.3, 0.5)}
    x, y = noisy_pair((2, 1, 13, 11, 18))
    valid = np.ones(x.shape[2:], bool)
    valid[0, 1, 2] = valid[..., 13:] = False
    reference = functools.partial(oracle.masked_score, y=y, valid=valid, rank=3, **options)
    metric = with_gradients(MSSSIM(data_format="NCDHW", **options))
    scores, gradient = metric(np.where(valid, x, np.nan), y, mask=valid)
    np.testing.assert_allclose(scores, reference(x), atol=1e-6)
    assert_is_gradient(gradient, lambda x: reference(x).sum(), x)


@pytest.mark.parametrize(
    ("data_format", "shape", "scores", "local"),
    [
        ("NCDHW", (2, 5, 12, 13, 14), (2,), (2, 5, 2, 3, 4)),
        ("NCDHW", (5, 12, 13, 14), (), (5, 2, 3, 4)),
        ("NDHWC", (12, 13, 14), (), (2, 3, 4)),
        ("NDHW", (2, 12, 13, 14), (2,), (2, 2, 3, 4)),
        ("NTCHW", (2, 5, 3, 13, 14), (2, 5), (2, 5, 3, 3, 4)),
        ("NTHWC", (5, 13, 14, 3), (5,), (5, 3, 4, 3)),
    ],
)
def test_the_shapes_of_scores_and_maps(data_format, shape, scores, local):
    image = jax.ShapeDtypeStruct(shape, np.float32)
    for metric, want in ((psnr, scores), (ssim, scores), (ssim_map, local)):
        metric = functools.partial(metric, data_format=data_format)
        assert jax.eval_shape(metric, image, image).shape == want


def test_a_volume_is_cropped_on_all_six_faces():
    x, y = noisy_pair((2, 6, 7, 8))
    want = oracle.psnr(x[:, 2:-2, 2:-2, 2:-2], y[:, 2:-2, 2:-2, 2:-2])
    np.testing.assert_allclose(psnr(x, y, data_format="NDHW", crop=2), want, rtol=1e-6)


def test_each_frame_of_a_video_gets_its_own_score():
    x, y = noisy_pair((2, 4, 3, 13, 14))
    got = ssim(np.moveaxis(x, 2, -1), np.moveaxis(y, 2, -1), data_format="NTHWC")
    np.testing.assert_allclose(got, oracle.ssim(x, y), atol=1e-6)
