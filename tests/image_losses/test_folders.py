"""`score_folders` and `gradreduce score`, on folders as people have them."""

import csv
import json
import math
import sys
import unicodedata
from pathlib import Path

import numpy as np
import pytest
import tifffile
from image_losses import oracle
from PIL import Image
from scipy.ndimage import uniform_filter
from skimage.color import rgb2ycbcr
from skimage.metrics import peak_signal_noise_ratio, structural_similarity

from gradreduce.cli import main
from gradreduce.image_losses import _metrics, score_folders

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def pictures(*shape):
    """The noise grows towards one corner, so that a pixel scored twice or not at all shows."""
    x, y = oracle.noisy_pair(shape, noise=0.3)
    weight = np.outer(*(np.linspace(0.1, 1, side) for side in shape[:2]))
    weight = weight if x.ndim == 2 else weight[..., None]
    return np.uint8(255 * (x + weight * (y - x))), np.uint8(255 * x)


def expected(a, b, max_val=255):
    a, b = (np.moveaxis(np.atleast_3d(image), -1, 0) for image in (a, b))
    want = [oracle.psnr(a, b, max_val), oracle.ssim(a, b, max_val=max_val)]
    return pytest.approx(want, rel=1e-6, abs=1e-6)


A, B = pictures(20, 24, 3)


def save(files, **options):
    for name, content in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, bytes):
            Path(name).write_bytes(content)
        else:
            image = Image.fromarray(content) if isinstance(content, np.ndarray) else content
            image.save(name, **options)


def scores(**options):
    rows = score_folders("out", "ref", progress=False, **options).rows
    return {file: [psnr, ssim] for file, psnr, ssim in rows}


def refusal(capsys, *options):
    with pytest.raises(SystemExit, match="2"):
        main(["score", "out", "ref", "--csv", "scores.csv", *options])
    captured = capsys.readouterr()
    assert not captured.out and not Path("scores.csv").exists()
    (line,) = captured.err.splitlines()
    return line


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_every_size_is_scored_by_one_program():
    # These lie on both sides of the sizes at which PSNR or SSIM needs another patch.
    sizes = [(11, 64), (255, 256), (257, 30), (12, 500), (501, 270)]
    pairs = {f"{height}.png": pictures(height, width) for height, width in sizes}
    for name, (a, b) in pairs.items():
        save({f"out/{name}": a, f"ref/{name}": b})
    before = _metrics._ssim._cache_size()
    assert scores() == {name: expected(*pair) for name, pair in pairs.items()}
    assert _metrics._ssim._cache_size() <= before + 1


def test_the_matlab_convention_pools_the_whole_image():
    a, b = pictures(641, 769)  # Blocks of 3 overhang the edges, and need two patches.
    save({"out/a.bmp": a, "ref/a.bmp": b})
    pooled = (uniform_filter(np.float64(image), 3)[None, ::3, ::3] for image in (a, b))
    want = [oracle.psnr(a[None], b[None], 255), oracle.ssim(*pooled, max_val=255)]
    assert scores(convention="matlab") == {"a.bmp": pytest.approx(want, 1e-6)}


def test_the_command_scores_super_resolution_as_scikit_image_does(capsys):
    save({"out/a_x4.png": A, "ref/a.png": np.pad(B, [(0, 3), (0, 1), (0, 0)])})
    assert "pass suffix='_x4' (--suffix='_x4' in the shell)" in refusal(capsys)
    assert "is 24x20 pixels and its reference is 25x23. To cut" in refusal(capsys, "--suffix=_x4")
    options = "--suffix _x4 --modcrop 4 --color y --crop 4 --convention skimage --json s.json"
    assert main(["score", "out", "ref", *options.split()]) == 0
    a, b = (np.uint8(rgb2ycbcr(image)[4:-4, 4:-4, 0].round()) for image in (A, B))
    psnr, ssim = peak_signal_noise_ratio(a, b), structural_similarity(a, b)
    report = json.loads(Path("s.json").read_text())
    assert report["mean"] == pytest.approx({"psnr": psnr, "ssim": ssim}, 1e-6)
    assert (report["options"]["crop"], report["images"][0]["file"]) == (4, "a_x4.png")
    captured = capsys.readouterr()
    assert captured.out.splitlines()[-1].split()[-2:] == [f"{psnr:.2f}", f"{ssim:.4f}"]
    assert not captured.err


def test_names_pair_across_extensions_subfolders_and_spellings(capsys):
    accented = unicodedata.normalize("NFD", "é")
    outputs = ["a.v1.PNG", "a.v2.png", "clip/a.v1.png", f"{accented}.png"]
    references = ["a.v1.bmp", "a.v2.TIF", "clip/a.v1.ppm", "é.png"]
    for shift, (output, reference) in enumerate(zip(outputs, references, strict=True), start=1):
        save({f"out/{output}": A >> shift, f"ref/{reference}": B >> shift})
    save(dict.fromkeys(["out/._a.png", "out/.cache/a.png", "ref/Thumbs.db", "ref/log.TXT"], b"?"))
    found = score_folders("out", Path("ref"))
    assert [row.file for row in found.rows] == outputs
    assert [row[1:] for row in found.rows] == [expected(A >> n, B >> n) for n in (1, 2, 3, 4)]
    means = np.mean([row[1:] for row in found.rows], 0)
    assert (found.mean_psnr, found.mean_ssim) == pytest.approx(means)
    assert "<td>mean of 4</td>" in found._repr_html_()
    assert "0/4" in capsys.readouterr().err


def test_one_folder_may_lie_in_the_other():
    save({"out/a.png": A, "out/truth/a.png": B})
    assert len(score_folders("out", "out/truth", progress=False).rows) == 1


def test_files_are_scored_as_they_look():
    palette, clear = Image.fromarray(A).quantize(), np.dstack([A, np.zeros_like(A[..., 0])])
    save({"out/grey.png": A[..., 0], "out/palette.png": palette, "out/clear.png": clear})
    save({f"ref/{name}.png": B for name in ("grey", "palette", "clear")})
    # The modcrop must cut the bottom and right of the upright picture.
    exif = Image.Exif()
    exif[0x0112] = 6
    save({"out/turned.png": A})
    save({"ref/turned.png": np.rot90(np.pad(B, [(0, 1), (0, 1), (0, 0)]))}, exif=exif)
    assert scores(modcrop=2) == {
        "clear.png": expected(np.full_like(A, 255), B),
        "grey.png": expected(A[..., [0, 0, 0]], B),
        "palette.png": expected(np.asarray(palette.convert("RGB")), B),
        "turned.png": expected(A, B),
    }


def test_16_bit_grey_keeps_its_depth_and_takes_a_range():
    a, b = (np.uint16(image[..., 0]) * 16 + image[..., 1] // 16 for image in (A, B))
    save({"out/a.png": a, "ref/a.pgm": b})
    assert scores() == {"a.png": expected(a, b, 65535)}
    assert scores(max_val=4095) == {"a.png": expected(a, b, 4095)}


def test_what_may_spoil_a_score_gets_one_warning_that_names_the_files(capsys):
    deep = b"P6 24 20 65535 " + (np.uint16(B) * 256).astype(">u2").tobytes()
    save({"out/a.png": A, "ref/a.ppm": deep, "out/b.png": A, "ref/b.ppm": deep, "out/c.exr": b"?"})
    assert main(["score", "out", "ref"]) == 0
    unknown, cut = capsys.readouterr().err.splitlines()
    assert unknown.endswith("warning: Left out of out, as not of a known image type: c.exr.")
    assert "warning: a.png, b.png: Pillow keeps only 8 bits" in cut


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"out/b.png": A}, "ref has no reference for b.png. Partners have the same name"),
        ({f"ref/{n:02}.png": B for n in range(12)}, "08.png, 09.png and 2 more."),
        ({"out/a.jpg": A}, "out holds both a.jpg and a.png"),
        ({"out/b\n.png": A}, "for 'b\\n.png'"),
        ({"out/a.png": A[:, :12], "ref/a.png": B[:12]}, "is 24x12. Save both at one size"),
        ({"out/a.png": b""}, "a.png: Cannot read out/a.png"),
        ({"out/a.png": A[1:], "out/b.png": A, "ref/b.png": b"?"}, "scored either: b.png."),
        ({"out/a.png": A[:10], "ref/a.png": B[:10]}, "a.png: SSIM needs 11x11 pixels"),
        ({"out/b.tif": np.float32(A[..., 0]), "ref/b.png": B[..., 0]}, "their units may differ"),
        ({"out/b.tif": np.full((20, 24), np.nan, "f"), "ref/b.png": B}, "out/b.tif holds NaN"),
    ],
)
def test_a_file_that_cannot_be_scored_is_named(files, message, capsys):
    save({"out/a.png": A, "ref/a.png": B, **files})
    assert message in refusal(capsys)


def test_a_tiff_that_pillow_would_misread_is_refused(capsys):
    save({"ref/a.png": B, "out/.keep": b""})
    tifffile.imwrite("out/a.tif", np.moveaxis(np.uint16(A) * 257, -1, 0), photometric="rgb")
    assert "Pillow misreads" in refusal(capsys)
    tifffile.imwrite("out/a.tif", np.moveaxis(A, -1, 0), photometric="rgb")
    assert scores()["a.tif"] == expected(A, B)


def test_a_grey_image_that_may_hold_luma_already_is_named():
    save({"out/a.png": A[..., 0], "ref/a.png": B})
    with pytest.warns(UserWarning, match="a.png: One image of the pair is grey"):
        scores(color="y")


def test_modcrop_cuts_a_pair_of_one_size_alike():
    save({"out/a.png": A, "ref/a.png": B})
    assert scores(modcrop=7)["a.png"] == expected(A[:14, :21], B[:14, :21])


def test_part_of_a_file_is_never_scored(capsys):
    save({"out/a.tif": A}, save_all=True, append_images=[Image.fromarray(B)])
    save({"ref/a.png": B})
    assert "out/a.tif holds 2 frames" in refusal(capsys)
    save({"out/a.tif": A, "ref/a.png": Path("ref/a.png").read_bytes()[:500]})
    assert "Cannot read ref/a.png" in refusal(capsys)


def test_a_missing_folder_image_or_package_is_named(capsys, monkeypatch):
    assert "Cannot list out: No such file" in refusal(capsys)
    save({"out/a.npy": b"?"})
    assert "out holds no images, only a.npy" in refusal(capsys)
    monkeypatch.setitem(sys.modules, "PIL", None)
    assert "pip install pillow" in refusal(capsys)


def test_names_stay_text_in_a_spreadsheet():
    names = ["-2.png", "0801.png", "=1+1.png", "@a.png", 'a,"b";=c.png', "猫.png"]
    save({f"{folder}/{name}": A for name in names for folder in ("out", "ref")})
    assert main(["score", "out", "ref", "--csv", "s.csv"]) == 0
    text = Path("s.csv").read_text("utf-8")
    assert text.startswith("\ufefffile,psnr,ssim\n")
    files = [row[0] for row in csv.reader(text.splitlines()[1:])]
    assert all(file[0] not in "=+-@" for file in files)
    assert list(map(Path, files)) == list(map(Path, names))


def test_equal_images_give_valid_json_and_csv():
    save({"out/a.png": A, "ref/a.png": A})
    assert main(["score", "out", "ref", "--json", "s.json", "--csv", "s.csv"]) == 0
    report = json.loads(Path("s.json").read_text(), parse_constant=pytest.fail)
    assert (float(report["mean"]["psnr"]), report["mean"]["ssim"]) == (math.inf, 1)
    assert Path("s.csv").read_text() == 'file,psnr,ssim\n"a.png",inf,1.0\n'


def test_an_unwritable_file_does_not_lose_the_scores(capsys):
    save({"out/a.png": A, "ref/a.png": B})
    assert main(["score", "out", "ref", "--csv", "gone/s.csv", "--json", "s.json"]) == 1
    captured = capsys.readouterr()
    assert "mean of 1" in captured.out and Path("s.json").exists()
    (line,) = captured.err.splitlines()
    assert "Cannot write gone/s.csv" in line
