import json
import math
import sys

import jobs
import pytest
from replicas import several_devices

from gradreduce.cli import main
from gradreduce.cli._bench import recommend
from gradreduce.cli._measure import Measurement
from gradreduce.cli._shapes import PRESETS, read_shapes

QUICK = ["--rounds", "1", "--compressors", "none", "bf16"]


@pytest.fixture
def shapes(tmp_path):
    path = tmp_path / "shapes.txt"
    path.write_text("64x64\n128\n")
    return str(path)


@pytest.mark.parametrize(
    ("name", "leaves", "parameters"), [("resnet50", 161, 25_557_032), ("gpt2", 148, 124_439_808)]
)
def test_presets_have_the_published_sizes(name, leaves, parameters):
    assert (len(PRESETS[name]), sum(map(math.prod, PRESETS[name]))) == (leaves, parameters)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize(
    "text",
    [
        "3x4\r\n\r\n5  # a bias\r\n()",
        "3, 4\n5,\n[]",
        "layer1/kernel: (3, 4)\nlayer1/bias: (5,)\nscale = ()",
        "fc1.weight torch.Size([3, 4])\nfc1.bias\tfloat32[5]\ns []",
        "[[3, 4], [5], []]",
        '{"dense": {"kernel": [3, 4], "bias": [5]}, "scale": []}',
    ],
)
def test_shapes_as_people_write_them(text, encoding, tmp_path):
    (tmp_path / "file").write_text(text, encoding)
    assert read_shapes(tmp_path / "file") == [(3, 4), (5,), ()]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("3x4\n3x-4", "line 2, '3x-4', is not a shape"),
        ("2.5", "line 1"),
        ("[[3, null]]", "not part of a list of sizes"),
        ("# nothing", "no shape"),
        (None, "cannot read"),
    ],
)
def test_a_bad_file_is_named(text, message, tmp_path, capsys):
    if text is not None:
        (tmp_path / "file").write_text(text)
    with pytest.raises(SystemExit, match="2"):
        main(["bench", "--shapes", str(tmp_path / "file")])
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("encoding", ["utf-16", "utf-32", "cp1252"])
def test_another_encoding_is_refused_with_the_fix(encoding, tmp_path, capsys):
    (tmp_path / "file").write_text("café: 3x4", encoding)
    with pytest.raises(SystemExit, match="2"):
        main(["bench", "--shapes", str(tmp_path / "file")])
    assert "Save it as UTF-8" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("speedups", "sent", "expected"),
    [
        ({"fp16": 1.1, "2bit": 0.5}, 100, "none"),
        ({"none": 3, "fp16": 3.2}, 100, "none"),
        ({"fp16": 1.9, "2bit": 2.1}, 100, "fp16"),
        ({"fp16": 1.9, "2bit": 8}, 100, "2bit"),
        ({"fp16": 5}, 0, "none"),
    ],
)
def test_recommendation(speedups, sent, expected):
    errors = {"pmean": 0, "none": 0, "fp16": 1e-4, "2bit": 0.7}
    found = {"pmean": 1, **speedups}.items()
    assert recommend([Measurement(n, 10 / s, s, sent, errors[n]) for n, s in found])[0] == expected


def check(report, replicas):
    results = {result["name"]: result for result in report["results"]}
    dense = 2 * 4 * (64 * 64 + 128) * (replicas - 1) / replicas
    assert [result["bytes_per_step"] for result in results.values()] == [dense, dense, dense / 2]
    assert results["none"]["error"] < 1e-6
    assert 2**-11 < results["bf16"]["error"] < 2**-8
    assert report["recommendation"] in ("none", "bf16")


@several_devices
def test_table_and_json_in_one_process(shapes, capsys):
    assert main(["bench", "--shapes", shapes, *QUICK, "--json"]) == 0
    check(json.loads(capsys.readouterr().out), replicas=8)
    main(["bench", "--shapes", shapes, *QUICK])
    output = capsys.readouterr().out
    assert "14,784" in output
    assert "Recommended: " in output


@pytest.mark.slow
def test_under_the_launcher_only_rank_0_prints(shapes):
    bench = [sys.executable, "-m", "gradreduce", "bench", "--shapes", shapes, *QUICK, "--json"]
    with jobs.Process([*jobs.LAUNCHER, "-np", 2, "--cpu-devices", 1, *bench]) as process:
        result = process.wait()
    assert (result.status, len(result.stdout.splitlines())) == (0, 1), result
    check(result.json(0), replicas=2)
