"""The demo, run as people run it."""

import re
import signal
import sys
import time
from pathlib import Path

import denoise
import jax
import jobs
import numpy as np
import pytest
from PIL import Image
from support import photographs, picture

import gradreduce as gr

pytestmark = pytest.mark.slow

DEMO = Path(denoise.__file__)
SHORT = ["--steps", "60", "--compression", "bf16"]  # It compiles in a fraction of int4's time.


@pytest.fixture(scope="module", autouse=True)
def shared_programs():
    """The runs compile much the same programs, so they share the tests' cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("JAX_COMPILATION_CACHE_DIR", jax.config.jax_compilation_cache_dir or "")
        patch.setenv("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
        yield


def run_alone(arguments, folder):
    with jobs.Process([sys.executable, DEMO, *arguments], cwd=folder) as process:
        result = process.wait(limit=600)
    assert result.status == 0, result
    return result


def scores(output, row):
    """RMS error, PSNR, SSIM and MS-SSIM, from a row that must have been printed once."""
    (numbers,) = re.findall(f"{row} (?:input|training)(.*)", output)
    return np.array(numbers.split(), float)


def traffic(output):
    match = re.search(r"sent (\d+) bytes a step against (\d+)", output.replace(",", ""))
    return tuple(map(int, match.groups()))


def panels(path, side):
    """The noisy, denoised and clean images of each row of the picture."""
    page = np.asarray(Image.open(path)) / 255
    tops = range(picture.TEXT_HEIGHT, len(page), side + picture.TEXT_HEIGHT)
    lefts = range(picture.GAP, page.shape[1], side + picture.GAP)
    return [[page[top : top + side, left : left + side] for left in lefts] for top in tops]


def test_a_shortened_default_run_beats_any_blur_and_prints_true_scores(tmp_path):
    from skimage import filters, metrics

    def measured(image, clean):
        ssim = metrics.structural_similarity(
            image,
            clean,
            data_range=1,
            channel_axis=-1,
            gaussian_weights=True,
            use_sample_covariance=False,
        )
        error = metrics.mean_squared_error(image, clean) ** 0.5
        return error, metrics.peak_signal_noise_ratio(clean, image), ssim

    result = run_alone(["--steps", "600"], tmp_path)
    assert (
        "4 (cpu)" in result.stdout and "Quantized(4)" in result.stdout and "100%" in result.stderr
    )
    sent, uncompressed = traffic(result.stdout)
    assert sent < uncompressed / 5

    rows = panels(tmp_path / "denoised.png", denoise.SCORED_SIDE)
    noisy, after = scores(result.stdout, "Noisy"), scores(result.stdout, "After")
    for column, printed in enumerate([noisy, after]):
        expected = np.mean([measured(row[column], row[2]) for row in rows], axis=0)
        np.testing.assert_allclose(printed[:3], expected, rtol=5e-3)
    assert after[3] > noisy[3] + 0.1
    for sigma in (0.7, 1, 1.4, 2, 3):
        blurred = [measured(filters.gaussian(x, sigma, channel_axis=-1), y) for x, _, y in rows]
        _, psnr, ssim = np.mean(blurred, axis=0)
        assert after[1] > psnr + 1 and after[2] > ssim + 0.05


def test_own_photographs_of_mixed_sizes_without_compression(tmp_path):
    first, second, third = map(Image.fromarray, photographs.bundled().training[:3])
    first.resize((177, 263)).save(tmp_path / "A.JPG")
    second.convert("L").save(tmp_path / "b.png")
    third.convert("P").resize((1401, 903)).save(tmp_path / "c.gif")
    (tmp_path / "notes.txt").write_text("Holiday")
    arguments = [*SHORT, "--images", ".", "--compression", "none", "--output", "out.png"]
    output = run_alone(arguments, tmp_path).stdout
    assert "Skipping notes.txt" in output and "2 to train on, 1 held out" in output
    assert scores(output, "After")[1] > scores(output, "Before")[1] + 1
    sent, uncompressed = traffic(output)
    assert sent == uncompressed
    assert np.shape(panels(tmp_path / "out.png", 176)) == (1, 3, 176, 176, 3)


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    return run_alone(SHORT, tmp_path_factory.mktemp("alone")).stdout


def stopped_alone_then_launched(script, *, args, cwd, **layout):
    run = cwd.with_name(f"{cwd.name}-run")
    args = [*args, "--checkpoints", run]
    with jobs.Process([sys.executable, script, *args], cwd=cwd) as process:
        # The first step compiles, so the bar is drawn again as soon as that has ended.
        while not re.search(r"\b[1-9]\d*/60", (so_far := process.so_far()).stderr):
            assert so_far.status is None, so_far
            time.sleep(0.01)
        process.popen.send_signal(signal.SIGTERM)
        (step,) = re.findall(r"Stopped after step (\d+)", process.wait().stdout)
    result = jobs.run(script, args=args, cwd=cwd, **layout)
    assert f"Resuming from step {step}." in result.stdout, result
    rng = np.random.default_rng(0)
    batches = photographs.random_patches(photographs.bundled().training, 16, 40, rng)
    for _ in range(60):
        next(batches)
    assert gr.checkpoint_metadata(run) == [rng.bit_generator.state] * 2
    return result


@pytest.mark.parametrize(
    "start", [stopped_alone_then_launched, pytest.param(jobs.mpirun, marks=jobs.needs_mpirun)]
)
def test_two_processes_match_one(start, alone, tmp_path):
    result = start(DEMO, processes=2, devices=2, args=SHORT, cwd=tmp_path)
    assert result.status == 0, result
    assert "4 (cpu), in 2 processes" in result.stdout
    assert traffic(result.stdout) == traffic(alone)
    after = scores(result.stdout, "After")
    assert after[1] > scores(result.stdout, "Before")[1] + 1
    # The sums are rounded in another order, so the runs drift a little.
    np.testing.assert_allclose(after, scores(alone, "After"), rtol=0.02)
    assert [path.name for path in tmp_path.iterdir()] == ["denoised.png"]
