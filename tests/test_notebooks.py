"""The notebooks run, and are stored small, with the outputs of one clean run."""

import json
import sys
from pathlib import Path

import jobs
import pytest

NOTEBOOKS = sorted(Path(__file__).parents[1].glob("notebooks/*.ipynb"))
MOST_BYTES = 400_000
every_notebook = pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)


def plots(cells):
    outputs = [output for cell in cells for output in cell.get("outputs", [])]
    return sum(kind.startswith("image/") for output in outputs for kind in output.get("data", {}))


def stored_cells(path):
    return json.loads(path.read_text(encoding="utf-8"))["cells"]


@every_notebook
def test_stored_outputs_are_small_and_clean(path):
    code = [cell for cell in stored_cells(path) if cell["cell_type"] == "code"]
    assert path.stat().st_size < MOST_BYTES
    assert plots(code) > 0
    assert [cell["execution_count"] for cell in code] == list(range(1, len(code) + 1))
    for output in (output for cell in code for output in cell["outputs"]):
        assert output["output_type"] != "error" and output.get("name") != "stderr"


@pytest.mark.slow
@every_notebook
def test_it_runs(path, tmp_path, monkeypatch):
    nbclient = pytest.importorskip("nbclient", reason="needs the notebooks extra")
    nbformat = pytest.importorskip("nbformat")
    # A kernel of our own, as an installed "python3" may belong to another environment.
    kernel = tmp_path / "kernels" / "current"
    kernel.mkdir(parents=True)
    argv = [sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
    spec = {"argv": argv, "display_name": "current", "language": "python"}
    (kernel / "kernel.json").write_text(json.dumps(spec))
    monkeypatch.setenv("JUPYTER_PATH", str(tmp_path))

    notebook = nbformat.read(path, as_version=4)
    client = nbclient.NotebookClient(notebook, kernel_name="current", timeout=jobs.LIMIT_SECONDS)
    client.execute(cwd=str(tmp_path), env=jobs.environment({"IPYTHONDIR": tmp_path / "ipython"}))
    assert plots(notebook.cells) == plots(stored_cells(path))
