"""Images as people have them: dtypes, layouts and Pillow modes."""

import pickle
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from image_losses import oracle
from PIL import Image

from gradreduce.image_losses import MSSSIM, PSNR, SSIM, psnr, ssim, ssim_map

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

X, Y = oracle.noisy_pair((2, 3, 12, 14))
A, B = (np.moveaxis(np.uint8(255 * image[0]), 0, -1) for image in (X, Y))


def hwc_psnr(a, b):
    return oracle.psnr(np.atleast_3d(a), np.atleast_3d(b), 255.0)


@pytest.mark.parametrize(
    ("arrange", "data_format", "as_nchw", "score_shape"),
    [
        (lambda v: v, None, lambda v: v, (2,)),
        (lambda v: np.moveaxis(v, 1, -1), None, lambda v: v, (2,)),
        (lambda v: np.moveaxis(v, 1, -1), "NHWC", lambda v: v, (2,)),
        (lambda v: v[0], None, lambda v: v[0], ()),
        (lambda v: v[0], "NCHW", lambda v: v[0], ()),
        (lambda v: np.moveaxis(v[0], 0, -1), None, lambda v: v[0], ()),
        (lambda v: np.moveaxis(v[0], 0, -1), "HWC", lambda v: v[0], ()),
        (lambda v: v[0, 0], None, lambda v: v[0, :1], ()),
        (lambda v: v[0, 0], "NHWC", lambda v: v[0, :1], ()),
        (lambda v: v[:, 0], "NHW", lambda v: v[:, :1], (2,)),
    ],
)
def test_layouts(arrange, data_format, as_nchw, score_shape):
    x, y = arrange(X), arrange(Y)
    scores = psnr(x, y, data_format=data_format)
    assert scores.shape == score_shape
    np.testing.assert_allclose(scores, oracle.psnr(as_nchw(X), as_nchw(Y)), rtol=1e-6)
    local = ssim_map(x, y, filter_size=2, data_format=data_format)
    np.testing.assert_allclose(local, arrange(oracle.ssim_map(X, Y, filter_size=2)), atol=1e-5)


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16, np.float64, np.longdouble, ">f4"])
def test_floats_are_scored_in_float32(dtype):
    x, y = X.astype(dtype), Y.astype(dtype)
    scores = psnr(x, y)
    assert scores.dtype == jnp.float32
    np.testing.assert_allclose(scores, oracle.psnr(x, y), rtol=1e-6)


@pytest.mark.slow
def test_bfloat16_against_float32_gets_a_bfloat16_gradient():
    x = jnp.asarray(X, jnp.bfloat16)
    gradient = jax.jit(jax.grad(lambda x: ssim(x, Y, filter_size=3).sum()))(x)
    assert gradient.dtype == jnp.bfloat16
    want = oracle.gradients(oracle.ssim, np.float32(x), Y, filter_size=3)[0]
    oracle.assert_close_to_peak(np.float32(gradient), want, 2**-8)


def test_all_zero_float16_images_have_an_ssim_of_one():
    black = np.zeros((12, 14), np.float16)
    assert ssim(black, black) == 1


def test_uint8_scores_as_the_same_image_in_floats():
    assert ssim(A, B) == pytest.approx(float(ssim(A / 255, B / 255)), abs=1e-6)


def test_natural_ranges():
    assert psnr(A, B) == pytest.approx(hwc_psnr(A, B))
    assert psnr(np.uint16(A) * 257, np.uint16(B) * 257) == pytest.approx(hwc_psnr(A, B))
    np.testing.assert_allclose(psnr(X > 0.5, Y > 0.5), oracle.psnr(X > 0.5, Y > 0.5), rtol=1e-6)
    np.testing.assert_allclose(psnr(X > 0.5, Y), oracle.psnr(X > 0.5, Y), rtol=1e-6)


def test_64_bit_integers_do_not_wrap_around():
    a, b = np.int64(A) << 32, np.int64(B) << 32
    assert psnr(a, b, max_val=255 << 32) == pytest.approx(hwc_psnr(A, B))


def test_an_empty_batch_has_no_scores():
    assert psnr(X[:0], Y[:0]).shape == ssim(X[:0], Y[:0], filter_size=2).shape == (0,)


@pytest.mark.parametrize(
    ("mode", "shown_as"),
    [("RGB", "RGB"), ("L", "L"), ("1", "L"), ("P", "RGB"), ("RGBA", "RGB"), ("LA", "L")]
    + [(mode, "RGB") for mode in ("CMYK", "YCbCr", "HSV", "RGBX")],
)
def test_pillow_images_are_scored_as_they_look(mode, shown_as):
    a, b = (Image.fromarray(v).convert(mode, palette=Image.Palette.ADAPTIVE) for v in (A, B))
    want = hwc_psnr(*(np.asarray(image.convert(shown_as)) for image in (a, b)))
    assert psnr(a, b) == pytest.approx(want)


@pytest.mark.parametrize(("dtype", "factor"), [("<u2", 257), (">u2", 257), ("f4", 1 / 255)])
def test_deep_pillow_images_keep_their_depth(dtype, factor):
    a, b = (Image.fromarray((v[..., 0] * float(factor)).astype(dtype)) for v in (A, B))
    assert psnr(a, b) == pytest.approx(hwc_psnr(A[..., 0], B[..., 0]))


@pytest.mark.parametrize("mode", ["RGBA", "RGBa", "LA", "La", "P", "PA"])
def test_transparency_is_laid_over_white(mode):
    image = Image.fromarray(np.dstack([A, B[..., 0]]))
    if mode == "P":
        image = image.convert("RGB").quantize(8)
        image.info["transparency"] = 3
    elif mode == "PA":
        image = image.convert("RGB").quantize(8).convert("PA")
        image.putalpha(100)
    else:
        image = image.convert(mode.upper()).convert(mode)
    layers = image.convert("LA" if mode == "La" else "RGBA").convert("RGBA")
    shown = Image.alpha_composite(Image.new("RGBA", image.size, "white"), layers)
    assert psnr(image, shown.convert("L" if mode[0] == "L" else "RGB")) > 55


def test_a_pillow_image_takes_the_layout_of_the_array_beside_it():
    image, want = Image.fromarray(A), pytest.approx(hwc_psnr(A, B))
    assert psnr(image, B) == want
    assert psnr(image, np.moveaxis(B, -1, 0), data_format="NCHW") == want
    narrow = image.crop((0, 0, 14, 3))  # As an array, its layout would be ambiguous.
    assert psnr(narrow, B[:3]) == pytest.approx(hwc_psnr(A[:3], B[:3]))


@pytest.mark.parametrize(
    ("x", "y", "max_val"),
    [
        (255 * X, 255 * Y, None),
        (X, -255 * Y, None),
        (jnp.asarray(X), 255 * Y, None),
        (Image.fromarray(A), Image.fromarray(B), 1),
        (X, Y, 255),
    ],
)
def test_data_far_from_max_val_warns_at_the_callers_line(x, y, max_val):
    with pytest.warns(UserWarning, match="max_val") as caught:
        psnr(x, y, max_val=max_val)
    assert [warning.filename for warning in caught] == [__file__]


def test_signed_and_overshooting_data_do_not_warn():
    np.testing.assert_allclose(psnr(2 * X - 1, 2 * Y - 1, max_val=2), psnr(X, Y), rtol=1e-6)
    assert np.isfinite(psnr(1.5 * X, Y - 0.5)).all()


@pytest.mark.parametrize(
    ("x", "y", "max_val"), [(2 * X - 1, 2 * Y - 1, 2), (X, -X, 2), (jnp.asarray(X), Y - 0.5, None)]
)
def test_signed_data_warns_where_black_matters(x, y, max_val):
    with pytest.warns(UserWarning, match=r"value_range=\(-1, 1\)") as caught:
        ssim_map(x, y, max_val=max_val, filter_size=2)
    assert [warning.filename for warning in caught] == [__file__]


def test_noise_below_black_and_a_stated_range_do_not_warn():
    noisy = np.float32(np.random.default_rng(0).normal(0, 0.2, X.shape))
    assert noisy.min() < -0.5
    assert np.isfinite(ssim_map(noisy, 0 * X, filter_size=2)).all()
    assert np.isfinite(psnr(1000 + X, 1000 + Y, value_range=(1000, 1001))).all()
    assert np.isfinite(psnr(np.where(Y > 0.5, X, -9999), Y, mask=Y > 0.5)).all()
    with pytest.warns(UserWarning, match="from -1, but the range spans 2"):
        psnr(255 * X, 255 * Y, value_range=(-1, 1))


def test_a_cell_shows_the_options_that_were_set():
    assert (
        repr(PSNR(color="y", crop=4)) == "PSNR(max_val=None, data_format=None, color='y', crop=4)"
    )
    assert SSIM(value_range=np.array([-1, 1])) == SSIM(value_range=(-1.0, 1.0)) != SSIM()
    assert pickle.loads(pickle.dumps(SSIM())) == SSIM(filter_size=11)


def test_cells_are_values():
    cell = MSSSIM(np.uint8(255), np.array([0.5, 0.5]), np.int64(7), data_format="NHWC")
    assert cell == MSSSIM(255, [0.5, 0.5], 7, data_format="NHWC")
    assert len({SSIM(), SSIM(), PSNR(jnp.float32(2)), PSNR(2)}) == 2
    assert repr(cell) == (
        "MSSSIM(max_val=255.0, power_factors=(0.5, 0.5), filter_size=7, filter_sigma=1.5, "
        "k1=0.01, k2=0.03, data_format='NHWC')"
    )
    with pytest.raises(AttributeError):
        cell.k1 = 1


@pytest.mark.slow
def test_arrays_are_scored_without_importing_pillow():
    program = (
        "import sys, numpy; from gradreduce.image_losses import psnr;"
        "psnr(numpy.eye(3), numpy.eye(3)); assert 'PIL' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", program], check=True)
