"""A wheel and a git URL each install, with the runtime dependencies alone, and work.

pip needs to reach a package index. The git URL installs what is committed.
"""

import json
import sys
import venv
import zipfile
from pathlib import Path

import jobs
import pytest

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[1]
INSTALL_SECONDS = 900
TRAIN = """
import importlib.util, json
import jax.numpy as jnp, optax
import gradreduce as gr

gr.init()
reducer = gr.DistributedGradReducer(compression="2bit")
step = gr.TrainStep(lambda w, x: jnp.mean(w * x), optax.sgd(1.0), reducer)
state, _ = step(step.init(jnp.zeros(())), jnp.array([[0.75], [0.25]][gr.rank()]))
extras = list(filter(importlib.util.find_spec, ["PIL", "flax", "orbax", "pytest", "tensorstore"]))
print(json.dumps({"w": float(step.params(state)), "file": gr.__file__, "extras": extras}))
"""


def run(*command, cwd):
    with jobs.Process(command, {"PYTHONPATH": "", "PYTHONDONTWRITEBYTECODE": ""}, cwd) as process:
        result = process.wait(INSTALL_SECONDS)
    assert result.status == 0, result
    return result


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", ROOT, cwd=folder)
    (built,) = folder.glob("gradreduce-*.whl")
    return built


def test_the_wheel_holds_the_package_and_nothing_else(wheel):
    with zipfile.ZipFile(wheel) as archive:
        files = {name for name in archive.namelist() if ".dist-info/" not in name}
    modules = {path.relative_to(ROOT).as_posix() for path in ROOT.glob("gradreduce/**/*.py")}
    assert files == modules | {"gradreduce/py.typed"}


def test_an_installed_copy_trains_alone_and_under_its_launcher(wheel, tmp_path):
    venv.create(tmp_path / "venv", symlinks=True)
    python, command = (tmp_path / "venv" / "bin" / name for name in ("python", "gradreduce"))
    pip = sys.executable, "-m", "pip", "--python", python
    (tmp_path / "train.py").write_text(TRAIN)
    # One environment serves both, as installing JAX takes most of the time.
    for requirement in [wheel, f"git+{ROOT.as_uri()}"] if (ROOT / ".git").exists() else [wheel]:
        run(*pip, "uninstall", "--yes", "gradreduce", cwd=tmp_path)
        run(*pip, "install", "--no-compile", requirement, cwd=tmp_path)
        # Only rank 0's gradient reaches the threshold of 0.5, which the replicas then average.
        alone = json.loads(run(python, "train.py", cwd=tmp_path).stdout)
        assert (alone["w"], alone["extras"]) == (-0.5, [])
        assert Path(alone["file"]).is_relative_to(tmp_path)
        job = run(command, "run", "-np", 2, "--cpu-devices", 1, "train.py", cwd=tmp_path)
        assert [job.json(rank)["w"] for rank in range(2)] == [-0.25, -0.25]
