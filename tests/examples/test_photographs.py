"""The demo's --images, on folders as people have them, and its other options."""

import denoise
import numpy as np
import pytest
from PIL import ExifTags, Image
from support import photographs

COLOUR = np.random.default_rng(0).integers(256, size=(180, 200, 3), dtype=np.uint8)
GREY = COLOUR[..., 0]


def save_noise(path, seed=0, size=(180, 180)):
    path.parent.mkdir(exist_ok=True)
    pixels = np.random.default_rng(seed).integers(256, size=(*size, 3), dtype=np.uint8)
    Image.fromarray(pixels).save(path)


def reread(image, path, **options):
    image.save(path, **options)
    return photographs.read(path)


@pytest.mark.parametrize(
    ("name", "pixels"),
    [
        ("8.png", GREY),
        ("16.png", GREY.astype(np.uint16) * 257),
        ("16.tif", (GREY.astype(np.uint16) * 257).astype(">u2")),
        ("16.pgm", GREY.astype(np.uint16) * 257),
        ("float.tif", GREY.astype(np.float32) / 255),
    ],
)
def test_grey_of_any_depth(name, pixels, tmp_path):
    actual = reread(Image.fromarray(pixels), tmp_path / name)
    np.testing.assert_array_equal(actual, np.dstack([GREY] * 3))


def test_palette(tmp_path):
    image = Image.fromarray(GREY)
    palette = COLOUR.reshape(-1, 3)[:256]
    image.putpalette(palette.tobytes())
    np.testing.assert_array_equal(reread(image, tmp_path / "a.png"), palette[GREY])


def test_cmyk(tmp_path):
    image = Image.fromarray(COLOUR).convert("CMYK")
    np.testing.assert_array_equal(reread(image, tmp_path / "a.tif"), COLOUR)


@pytest.mark.parametrize("channels", [1, 3])
def test_transparency_lies_over_white(channels, tmp_path):
    colour, alpha = COLOUR[..., :channels], COLOUR[..., 1:2]
    actual = reread(Image.fromarray(np.dstack([colour, alpha])), tmp_path / "a.png")
    expected = 255 + (colour - 255.0) * (alpha / 255)
    assert np.abs(actual - expected).max() <= 1


def test_exif_rotation(tmp_path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6  # A quarter turn clockwise.
    image = Image.fromarray(COLOUR)
    upright = reread(image, tmp_path / "a.JPG", exif=exif)
    np.testing.assert_array_equal(upright, np.rot90(reread(image, tmp_path / "b.jpg"), -1))


def test_a_large_photograph_is_shrunk_in_proportion(tmp_path):
    actual = reread(Image.new("RGB", (3000, 1500), (200, 100, 50)), tmp_path / "a.jpg")
    assert actual.shape == (512, 1024, 3)
    assert np.abs(actual - np.array([200, 100, 50])).max() <= 2


def test_unusable_files_are_named_and_skipped(tmp_path):
    for seed, name in enumerate(["A.JPG", "b.Png", "trip/c é.webp", ".thumbnails/d.png"]):
        save_noise(tmp_path / name, seed, (177 + seed, 300))
    save_noise(tmp_path / "icon.png", size=(32, 400))
    Image.fromarray(GREY.astype(np.float32)).save(tmp_path / "depth.tif")
    (tmp_path / "copy.png").write_bytes((tmp_path / "b.Png").read_bytes())
    (tmp_path / "cut.jpg").write_bytes((tmp_path / "A.JPG").read_bytes()[:3000])
    (tmp_path / "empty.png").touch()
    (tmp_path / "notes.txt").write_text("Holiday")

    warnings = []
    data = photographs.from_folder(tmp_path, warnings.append)
    assert data.captions == ["A.JPG"]
    assert [len(pixels) for pixels in data.held_out + data.training] == [177, 178, 179]
    expected = [
        "copy.png: it is a copy of b.Png",
        "cut.jpg: it cannot be read",
        "depth.tif: its values lie outside 0 to 1",
        "empty.png: it is not an image",
        "icon.png: it is 400x32, and each side must be at least 176",
        "notes.txt: it is not an image",
    ]
    for warning, text in zip(warnings, expected, strict=True):
        assert text in warning


def test_a_large_folder_is_cut_short_and_split_without_overlap(tmp_path, monkeypatch):
    monkeypatch.setattr(photographs, "MOST_PHOTOGRAPHS", 16)
    for shade in range(20):
        Image.new("L", (176, 176), shade).save(tmp_path / f"{shade:02}.png")
    warnings = []
    data = photographs.from_folder(tmp_path, warnings.append)
    assert len(data.held_out) == 3 and warnings == ["Using only the first 16 photographs."]
    assert sorted(pixels[0, 0, 0] for pixels in data.held_out + data.training) == list(range(16))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--images missing", "missing is not a folder"),
        ("--images one/a.png", "is not a folder"),
        ("--images empty", "Found 0 usable photographs in empty, but need at least 2"),
        ("--images one", "Found 1 usable photograph in one"),
        ("--images small", "at least 176x176"),
        ("--compression zip", "Unknown compression 'zip'"),
        ("--output missing/a.png", "The folder missing does not exist"),
        ("--output a.txt", "must name an image file"),
        ("--steps 0", "at least 1"),
    ],
)
def test_bad_options_get_a_message(arguments, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "empty").mkdir()
    save_noise(tmp_path / "one/a.png")
    for seed in range(2):
        save_noise(tmp_path / f"small/{seed}.png", seed, (100, 100))
    with pytest.raises(SystemExit, match="2"):
        denoise.main(arguments.split())
    assert message in capsys.readouterr().err
