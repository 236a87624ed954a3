"""Files that Pillow opens are scored as a viewer shows them."""

import io
import struct
import zlib

import numpy as np
import pytest
from image_losses import oracle
from PIL import Image

from gradreduce.image_losses import psnr, ssim

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

A, B = (np.uint8(255 * image) for image in oracle.noisy_pair((12, 14, 3)))
GREY = A[..., 0]
# How a camera stores an upright picture under each EXIF orientation.
STORED = {
    1: lambda v: v,
    2: lambda v: v[:, ::-1],
    3: lambda v: v[::-1, ::-1],
    4: lambda v: v[::-1],
    5: lambda v: v.swapaxes(0, 1),
    6: lambda v: np.rot90(v),
    7: lambda v: v[::-1, ::-1].swapaxes(0, 1),
    8: lambda v: np.rot90(v, -1),
}


def reopened(image, kind, **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return Image.open(file)


def oriented(pixels, orientation, kind, **options):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return reopened(Image.fromarray(STORED[orientation](pixels)), kind, exif=exif, **options)


@pytest.mark.parametrize("orientation", STORED)
@pytest.mark.parametrize(
    ("kind", "options"), [("PNG", {}), ("TIFF", {}), ("WEBP", {"lossless": 1})]
)
def test_every_orientation_is_turned_upright(orientation, kind, options):
    image = oriented(A, orientation, kind, **options)
    assert psnr(image, A) == np.inf
    assert psnr(image, A) == np.inf, "Reading an image must not change it."


def test_a_rotated_jpeg_equals_its_upright_self():
    photo = oriented(A, 6, "JPEG")
    assert ssim(photo, Image.fromarray(np.rot90(np.asarray(photo), -1))) == 1


def test_a_rotated_16_bit_image_keeps_its_depth():
    deep = np.uint16(GREY) * 256 + B[..., 0]
    assert psnr(oriented(deep, 8, "PNG"), deep) == np.inf


@pytest.mark.parametrize("color", [None, "y"])
@pytest.mark.parametrize("mode", ["P", "RGB", "RGBA", "LA", "CMYK", "I;16"])
def test_a_grey_picture_is_scored_as_its_mode_says(mode, color):
    image = Image.fromarray(GREY).convert(mode)
    if mode == "I;16":
        image = Image.fromarray(np.uint16(GREY) * 257)
    pair = GREY[None], B[None, ..., 0]
    if color and mode not in ("LA", "I;16"):  # A colour mode makes both RGB, which has a luma.
        pair = (np.floor(16.5 + x / 255 * 219) for x in pair)
    want = oracle.psnr(*pair, 255)
    assert psnr(image, Image.fromarray(B[..., 0]), color=color) == pytest.approx(want)


@pytest.mark.parametrize("color", ["y", "gray"])
def test_a_pixel_that_is_not_scored_does_not_decide_how_colour_is_read(color):
    output = np.dstack([B[..., 0]] * 3)
    before = psnr(Image.fromarray(GREY), Image.fromarray(output), color=color, crop=4)
    output[0, 0, 0] ^= 1
    assert psnr(Image.fromarray(GREY), Image.fromarray(output), color=color, crop=4) == before


def test_grey_and_colour_are_compared_in_colour():
    want = oracle.psnr(GREY[..., None], B, 255)
    assert psnr(Image.fromarray(GREY), Image.fromarray(B)) == pytest.approx(want)


@pytest.mark.parametrize("mode", ["L", "P", "RGB"])
def test_one_bit_white_is_white(mode):
    bits = Image.fromarray(GREY > 128)
    assert psnr(bits, bits.convert(mode)) == np.inf


def test_a_cmyk_jpeg_is_not_inverted():
    smooth = Image.fromarray(A[:1, :1]).resize((14, 12))
    assert psnr(reopened(smooth.convert("CMYK"), "JPEG", quality=100), smooth) > 45


@pytest.mark.parametrize(
    ("pixels", "clear", "white"),
    [
        (GREY, GREY[0, 0], 255),
        (np.uint16(GREY) * 3, 3 * int(GREY[0, 0]), 65535),
        (GREY > 9, 0, True),
    ],
)
def test_a_transparent_value_is_shown_white(pixels, clear, white):
    image = reopened(Image.fromarray(pixels), "PNG", transparency=int(clear))
    assert psnr(image, np.where(pixels == clear, white, pixels)) == np.inf


def test_an_array_that_does_not_match_names_the_mode():
    with pytest.raises(ValueError, match=r"img1 .* mode P, read upright as RGB.*convert\('L'\)"):
        psnr(Image.fromarray(GREY).convert("P"), GREY)
    with pytest.raises(ValueError, match=r"img2 .* mode RGB, read upright.*crop, resize"):
        psnr(np.rot90(A), oriented(A, 6, "PNG"))
    with pytest.raises(ValueError, match="a Pillow image is one slice"):
        psnr(Image.fromarray(A), A, data_format="DHW")


@pytest.mark.parametrize(("channels", "colour_type"), [(3, 2), (4, 6), (2, 4)])
def test_a_16_bit_png_that_pillow_cuts_to_8_warns(channels, colour_type):
    def chunk(name, data):
        return (
            struct.pack(">I", len(data)) + name + data + struct.pack(">I", zlib.crc32(name + data))
        )

    rows = np.full((12, 14 * channels), 65535, ">u2")
    file = b"\x89PNG\r\n\x1a\n" + chunk(
        b"IHDR", struct.pack(">IIBBBBB", 14, 12, 16, colour_type, 0, 0, 0)
    )
    file += chunk(b"IDAT", zlib.compress(b"".join(b"\0" + row.tobytes() for row in rows)))
    with pytest.warns(UserWarning, match="img2 is a file of 16 bits.*cv2.imread") as caught:
        psnr(Image.fromarray(A), Image.open(io.BytesIO(file + chunk(b"IEND", b""))))
    assert [warning.filename for warning in caught] == [__file__]
