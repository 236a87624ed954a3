"""`gradreduce export`, against the arrays that were saved and a reader written from the format."""

import enum
import json
import os
import resource
import shutil
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import jobs
import numpy as np
import optax
import pytest
from checkpoints import mock_bucket
from frameworks import nnx_or_skip
from replicas import assert_same_bits, mesh_of, normal, several_devices

import gradreduce as gr
from gradreduce.cli import main

STORED = Path(__file__).with_name("checkpoints")
DTYPES = {"F32": "f4", "F64": "f8", "BF16": jnp.bfloat16, "I32": "i4", "U32": "u4", "BOOL": bool}
ONE = np.float32(1)


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read(path="out"):
    """A safetensors file is the length of a JSON header, that header, and the tensors' bytes."""
    content = Path(path).read_bytes()
    end = 8 + int.from_bytes(content[:8], "little")
    tensors = {}
    for name, entry in json.loads(content[8:end]).items():
        data = content[end:][slice(*entry["data_offsets"])]
        tensors[name] = np.frombuffer(data, DTYPES[entry["dtype"]]).reshape(entry["shape"])
    return tensors


def exported(checkpoints="run", *options):
    assert main(["export", str(checkpoints), "out", *options]) == 0
    return read()


def save_fresh(params, reducer=None, **extras):
    step = gr.TrainStep(lambda *_, **__: 0.0, optax.sgd(1, momentum=0.5), reducer)
    gr.save_checkpoint("run", step.init(params, **extras), 1)


def save_steps(directory="run"):
    for number in (1, 2):
        gr.save_checkpoint(directory, {"params": {"w": np.float32(number)}}, number)


def test_names_are_paths_and_values_keep_their_bits(capsys):
    transposed, frozen = normal(0, 2, 3).T, np.int32([4, 5])
    half, empty = normal(1, 3).astype(jnp.bfloat16), np.zeros((0, 2), "f")
    params = {"layers": [(transposed, half), {"ids": frozen, "bias": None}], "a b": {7: ONE}}
    stats = {"mean": normal(2, 3), "seen": np.bool_(True)}
    save_fresh(params | {"empty": empty, "activation": jax.nn.relu}, model_state=stats)
    expected = {"layers.0.0": transposed, "layers.0.1": half, "layers.1.ids": frozen, "a b.7": ONE}
    expected |= {"model_state.mean": stats["mean"], "model_state.seen": stats["seen"]}
    assert_same_bits(exported(), expected | {"empty": empty})
    assert capsys.readouterr().out.splitlines() == [
        f"Wrote 7 tensors of checkpoint 1 to out ({os.path.getsize('out')} bytes).",
        "Left out: state.opt_state, state.step",
    ]


def test_an_equinox_model_gives_its_arrays():
    import equinox

    model = equinox.nn.MLP(2, 2, 2, 0, key=jax.random.key(0))
    save_fresh(model)
    (layer,) = model.layers
    assert_same_bits(exported(), {"layers.0.weight": layer.weight, "layers.0.bias": layer.bias})


def test_an_nnx_model_gives_its_variables_and_its_keys_data():
    nnx = nnx_or_skip()
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(nnx.BatchNorm(2, use_bias=False, rngs=rngs), nnx.Dropout(0.1, rngs=rngs))
    _, weights, rest = nnx.split(model, nnx.Param, ...)
    save_fresh(weights, model_state=rest)
    norm, dropout = model.layers
    expected = {
        "layers.0.scale": norm.scale[...],
        "model_state.layers.0.mean": norm.mean[...],
        "model_state.layers.0.var": norm.var[...],
        "model_state.layers.1.rngs.count": dropout.rngs.count[...],
        "model_state.layers.1.rngs.key": jax.random.key_data(dropout.rngs.key[...]),
    }
    assert_same_bits(exported(), expected)


def test_a_state_of_ones_own_gives_batch_statistics_and_names_the_rest(capsys):
    from flax.core import freeze

    kernel, mean, key = normal(0, 2, 3), normal(1, 3), jax.random.key(1, impl="philox4x32")
    params = freeze({"Dense_0": {"kernel": kernel}, "rate": 0.1, "key": key})
    model = {"params": params, "batch_stats": {"Norm_0": {"mean": mean}}, "cache": [ONE, ONE]}
    gr.save_checkpoint("run", {"model": model, "average": {"of": model}}, 1)
    expected = {"Dense_0.kernel": kernel, "rate": np.float64(0.1), "key": jax.random.key_data(key)}
    tensors = exported()
    assert tensors.pop("rate") == expected.pop("rate")
    assert_same_bits(tensors, expected | {"batch_stats.Norm_0.mean": mean})
    assert "Left out: state['average'], state['model']['cache']\n" in capsys.readouterr().out


@several_devices
def test_shards_are_joined_and_parameters_that_stay_local_are_stacked(capsys):
    whole, own, mesh = normal(0, 4, 2), normal(1, 3), jax.make_mesh((2, 2), ("data", "model"))
    reducer = gr.DistributedGradReducer(allreduce_filter=lambda path, _: "own" not in path)
    step = gr.TrainStep(lambda *_: 0.0, optax.sgd(1), reducer, mesh=mesh)
    split = jax.device_put(whole, jax.NamedSharding(mesh, jax.P("model")))
    gr.save_checkpoint("run", step.init({"split": split, "own": own}), 1)
    assert_same_bits(exported(), {"split": whole, "own": np.stack([own, own])})
    assert "each replica has its own: own\n" in capsys.readouterr().out


def test_only_a_replica_axis_is_dropped(capsys):
    params = {"w": normal(0, 4, 3), "b": normal(1, 4)}
    gr.save_checkpoint("plain", {"params": params}, 1)
    gr.save_checkpoint("mapped", gr.replicate({"params": params}), 1)
    for run in ("plain", "mapped"):
        assert_same_bits(exported(run), params)
        assert len(capsys.readouterr().out.splitlines()) == 1


@several_devices
def test_local_steps_give_the_shared_values_in_the_middle_of_a_round():
    def loss(w, x, *, model_state):
        return (w * x).sum(), model_state + 1

    local = gr.LocalSteps(optax.sgd(1), every=2, outer=optax.sgd(1))
    step = gr.TrainStep(loss, local, mesh=mesh_of(2))
    state = step.init(np.float32(0), model_state=np.float32(0))
    for _ in range(3):
        state, _ = step(state, np.float32([1, 3]))
    gr.save_checkpoint("run", state, 3)
    # One round has ended: two steps with a mean gradient of 2.
    assert_same_bits(exported(), {"params": np.float32(-4), "model_state": np.float32(2)})


@pytest.mark.parametrize("version", ["release_0_1", "version_2"])
def test_stored_checkpoints_of_both_formats(version):
    with np.load(STORED / version / "weighted" / "saved.npz") as saved:
        expected = {"w": saved[".params['w']"][0], "ids": np.int32([3, 1])}
    assert_same_bits(exported(STORED / version / "weighted"), expected)
    with np.load(STORED / version / "compressors" / "saved.npz") as saved:
        tensors = exported(STORED / version / "compressors" / "3")
        assert_same_bits(tensors.pop("model_state.drawn"), saved[".model_state['drawn']"][0])
        assert len(tensors) == 7
        assert_same_bits(tensors, {name: saved[f".params['{name}']"][0] for name in tensors})


@pytest.mark.parametrize("run", ["run", "gs://bucket/run"])
def test_the_step_is_the_latest_or_the_one_named(run):
    mock_bucket.emptied()
    save_steps(run)
    assert exported(run) == {"w": 2}
    assert exported(run, "--step", "1") == exported(f"{run}/1/") == {"w": 1}


def test_a_damaged_checkpoint_is_passed_over_aloud_unless_it_is_named(capsys):
    save_steps()
    shutil.rmtree("run/2/arrays")
    assert exported() == {"w": 1}
    out, err = capsys.readouterr()
    assert "of checkpoint 1" in out and err.startswith("gradreduce export: Checkpoint 2 is damaged")
    assert_refused("missing or cut short", capsys, "run/2", "out")


def assert_refused(message, capsys, *arguments):
    """One line says why, and the folder is as it was, with the earlier export in it."""
    before = sorted(os.listdir()), Path("out").read_bytes()
    with pytest.raises(SystemExit, match="2"):
        main(["export", *(arguments or ["run", "out"])])
    out, err = capsys.readouterr()
    assert not out and err.count("\n") == 1 and message in err, err
    assert (sorted(os.listdir()), Path("out").read_bytes()) == before


class Part(enum.IntEnum):
    HEAD = 0


@pytest.mark.parametrize(
    ("state", "message"),
    [
        ({"params": {"a.b": ONE, "a": {"b": ONE}}}, "would both be named a.b"),
        ({"params": {"batch_stats": ONE}, "batch_stats": ONE}, "would both be named batch_stats"),
        ({"params": {"__metadata__": ONE}}, "the file's own metadata"),
        ({"params": {"w": np.zeros((), jnp.int4)}}, "state['params']['w'] is int4"),
        ({"params": {Part.HEAD: ONE}}, "not plain values"),
        ({"weights": ONE}, "no field named params"),
    ],
)
def test_a_state_that_cannot_be_written_is_refused(state, message, capsys):
    gr.save_checkpoint("run", state, 1)
    Path("out").write_text("earlier")
    assert_refused(message, capsys)


def test_bad_arguments_are_refused(capsys, monkeypatch):
    save_steps()
    Path("out").write_text("earlier")
    shutil.copytree("run/2", "run/01")
    os.mkfifo("pipe")
    for command, message in {
        "nowhere out": "nowhere has no checkpoint",
        "out out": "Cannot use out for checkpoints",
        "run out --step 3": "no checkpoint 3; it holds [1, 2]",
        "run/1 out --step 2": "is checkpoint 1, but --step is 2",
        "run/01 out": "must be named by its step number",
        "run run": "it is a folder",
        "run run/1/manifest/metadata": "it is part of a checkpoint",
        "run new/": "it is a folder",
        "run pipe": "or a device",
        "run new/out": "there is no folder",
        "run gs://bucket/out": "it is a URL",
    }.items():
        assert_refused(message, capsys, *command.split())
    with monkeypatch.context() as patch:  # Permissions do not bind root, who may run the tests.
        patch.setattr(os, "access", lambda path, _: Path(path).name != "out")
        assert_refused("read-only", capsys)
    monkeypatch.setitem(sys.modules, "safetensors.numpy", None)
    assert_refused("pip install safetensors", capsys)


def test_a_write_that_fails_halfway_leaves_the_earlier_file(capsys):
    gr.save_checkpoint("run", {"params": normal(0, 1000)}, 1)
    Path("out").write_text("earlier")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2000, limits[1]))
    try:
        assert_refused("File too large", capsys)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_the_file_gets_the_usual_permissions_and_a_link_is_followed():
    save_steps()
    Path("other").touch()
    exported()
    assert os.stat("out").st_mode == os.stat("other").st_mode
    os.remove("out")
    os.symlink("other", "out")
    os.symlink("run/1", "best")
    os.chmod("other", 0o640)
    assert exported("best") == read("other") == {"w": 1}
    assert os.stat("other").st_mode & 0o777 == 0o640


@pytest.mark.slow
def test_it_joins_no_job_and_takes_no_device_and_other_commands_load_nothing_for_it(tmp_path):
    gr.save_checkpoint("run", {"params": {"key": jax.random.key(5)}}, 1)
    code = (
        "import sys; from gradreduce.cli import main;"
        "assert not {'safetensors', 'tensorstore'} & sys.modules.keys();"
        "main(['export', 'run', 'out'])"
    )
    # Under a platform that does not exist, any use of a device fails.
    environment = {"JAX_PLATFORMS": "absent", "GRADREDUCE_SIZE": 2, "GRADREDUCE_RANK": 1}
    with jobs.Process([sys.executable, "-c", code], environment, cwd=tmp_path) as process:
        result = process.wait()
    assert result.status == 0, result
    assert read()["key"].tolist() == [0, 5]
