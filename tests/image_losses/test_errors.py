"""Bad input is refused with its cause and its fix."""

import jax
import numpy as np
import pytest

from gradreduce.image_losses import MSSSIM, PSNR, SSIM, ms_ssim, psnr, ssim, ssim_map

IMAGE = np.zeros((16, 16), np.float32)


@pytest.mark.parametrize("metric", [psnr, ssim, ms_ssim, ssim_map, SSIM().loss])
@pytest.mark.parametrize(
    ("x", "y", "error", "message"),
    [
        (IMAGE, IMAGE[:1], ValueError, r"same shape, got \(16, 16\) and \(1, 16\)"),
        (np.uint8(IMAGE), IMAGE, TypeError, "uint8 and img2 is float32.* / 255"),
        (np.uint8(IMAGE), np.uint16(IMAGE), TypeError, "uint8 and img2 is uint16"),
        (np.int32(IMAGE), np.int32(IMAGE), ValueError, "int32 .*no natural range.*max_val"),
        (np.complex64(IMAGE), IMAGE, TypeError, "img1 must hold floats.*complex64"),
        (IMAGE, "photo.png", TypeError, "img2 must be .*got str.*PIL.Image.open"),
        ([IMAGE], [IMAGE], TypeError, "got list.*np.stack"),
        (IMAGE, np.ma.masked_equal(IMAGE, 0), TypeError, "img2 has masked pixels.*filled"),
    ],
)
def test_bad_pairs(metric, x, y, error, message):
    with pytest.raises(error, match=message):
        metric(x, y)


@pytest.mark.parametrize(
    ("shape", "data_format", "message"),
    [
        ((3, 16, 3), None, "data_format='CHW' or 'HWC'"),
        ((8, 16, 16), None, "'NHW' for a batch"),
        ((2, 3, 16, 4), None, "data_format='NCHW' or 'NHWC'"),
        ((2, 8, 16, 16), None, "data_format='NCHW' or 'NHWC'"),
        ((2, 3, 16, 16), "CHW", "names 3 axes"),
        ((16,), None, "2 to 4 axes"),
        ((2, 2, 3, 16, 16), "NCHW", "jax.vmap"),
        ((0, 16), None, "no pixels"),
    ],
)
def test_bad_shapes(shape, data_format, message):
    with pytest.raises(ValueError, match=message):
        psnr(np.zeros(shape), np.zeros(shape), data_format=data_format)


@pytest.mark.parametrize(
    ("metric", "shape", "message"),
    [
        (ssim, (8, 30), "at least 11.*filter_size=8 or less"),
        (ssim_map, (30, 10), "at least 11.*filter_size=10 or less"),
        (ms_ssim, (64, 64), "at least 176.*filter_size=4 or less, or at most 3 power_factors"),
        (ms_ssim, (175, 400), "at least 176.*filter_size=10 or less, or at most 4 power_factors"),
        (MSSSIM().loss, (12, 12), "larger images, or at most 1 power_factors"),
        (ms_ssim, (8, 8), "filter_size=8 or less with a single entry in power_factors"),
    ],
)
def test_small_images(metric, shape, message):
    with pytest.raises(ValueError, match=message):
        metric(np.zeros(shape), np.zeros(shape))


@pytest.mark.parametrize("options", [{"filter_size": 4}, {"power_factors": (0.2, 0.3, 0.5)}])
def test_the_suggested_settings_fit(options):
    image = jax.ShapeDtypeStruct((64, 64), np.float32)
    assert jax.eval_shape(MSSSIM(**options), image, image).shape == ()


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("max_val", [0, -1, np.nan, np.inf, "255", True, np.ones(2), 1j]),
        ("filter_size", [0, -3, 7.5, "11", True, None]),
        ("filter_sigma", [0, -1.5, np.nan, None]),
        ("k1", [0, -0.01, np.inf]),
        ("k2", [0, -0.03, "0.03"]),
        ("power_factors", [(), (0, 0), (0.5, -0.5), (np.nan,), 0.5, "12", None, [[1]], {0.5}]),
        ("value_range", [1, (1,), (0, 1, 2), (1, -1), (1, 1), (0, np.inf), (np.nan, 1), "01"]),
        ("color", ["Y", "grey", True]),
        ("crop", [-1, 1.5, None, (1, 1)]),
        ("convention", ["torch", 1]),
        ("implementation", ["triton", None]),
        ("data_format", ["nchw", "WHC", 1, ["NCHW"]]),
    ],
)
def test_bad_options_are_named_when_the_cell_is_made(name, values):
    for value in values:
        for cell in (PSNR, SSIM, MSSSIM):
            if name in vars(cell()):
                with pytest.raises((TypeError, ValueError), match=name):
                    cell(**{name: value})


def test_a_traced_option_says_how_to_make_it_static():
    with pytest.raises(TypeError, match=r"k1 is traced.*static"):
        jax.jit(ssim)(IMAGE, IMAGE, k1=0.01)


def test_a_traced_range_is_one_number():
    with pytest.raises(TypeError, match=r"max_val must be one real number.*jax.vmap"):
        jax.jit(psnr)(IMAGE, IMAGE, max_val=np.ones(2))


@pytest.mark.parametrize(
    ("cell", "options", "message"),
    [
        (PSNR, {"max_val": 2, "value_range": (-1, 1)}, "max_val or value_range, not both"),
        (MSSSIM, {"convention": "skimage"}, "scikit-image has no MS-SSIM"),
        (SSIM, {"convention": "skimage", "filter_size": 8}, "odd and at least 3, got 8"),
        (SSIM, {"convention": "skimage", "filter_sigma": 1}, "uniform window.*gaussian_weights"),
    ],
)
def test_options_that_contradict_each_other(cell, options, message):
    with pytest.raises(ValueError, match=message):
        cell(**options)
    with pytest.raises(ValueError, match=message):
        {PSNR: psnr, SSIM: ssim, MSSSIM: ms_ssim}[cell](IMAGE, IMAGE, **options)


@pytest.mark.parametrize(
    ("metric", "shape", "options", "message"),
    [
        (psnr, (16, 16, 4), {"color": "y"}, "needs RGB or grey.*4 channels"),
        (psnr, (16, 30), {"crop": 8}, "crop=8 is taken from every edge"),
        (ssim, (16, 30), {"crop": 3}, "10x24 pixels, after any crop.*filter_size=10 or less"),
        (ssim, (5, 16, 16), {"data_format": "DHW"}, "5x16x16 .*filter_size=5 or less"),
        (ssim, (16, 16), {"data_format": "DHW"}, "names 3 axes"),
        (ssim, (16,) * 3, {"data_format": "DHW", "convention": "matlab"}, "not score volumes"),
        (psnr, (2, 2, 16, 16, 3), {}, "'NTHWC' or 'NTCHW'.*'NDHWC' or 'NCDHW'"),
        (ms_ssim, (160, 200), {"convention": "tensorflow"}, "least 161.*10 or less.*most 4 power"),
        (psnr, (16, 16), {"mask": IMAGE}, "bools or integers, got float32.*mask > 0"),
        (psnr, (16, 16), {"mask": np.ones((1, 16), bool)}, r"shape \(16, 16\), got \(1, 16\)"),
        (psnr, (2, 3, 16, 16), {"mask": np.ones((3, 16, 16), bool)}, r"or \(2, 16, 16\) or"),
    ],
)
def test_options_that_do_not_suit_the_images(metric, shape, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        metric(np.zeros(shape), np.zeros(shape), **options)
