"""What a save writes and deletes, on a disk and in a bucket, and what a kill leaves."""

import contextlib
import itertools
import json
import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tensorstore

import gradreduce as gr
from gradreduce.checkpoint import _storage

VERSION_1 = Path(__file__).with_name("version_1") / "3"


def save(folder, step, value=None, **options):
    value = np.float32(step if value is None else value)
    gr.save_checkpoint(folder, {"params": value}, step, **options)


def value_in(folder, step=None):
    return gr.restore_checkpoint(folder, {"params": np.float32(0)}, step)["params"]


def contents(folder):
    return {str(x.relative_to(folder)): x.read_bytes() for x in folder.rglob("*") if x.is_file()}


def put(folder, files):
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)


@pytest.mark.parametrize(
    "name", ["run[1]", "a*b?", "50% {x} #é", "a|b", "7", "x.orbax-checkpoint-tmp-1", "deep/er/"]
)
def test_any_folder_name_works(name, tmp_path):
    folder = f"{tmp_path}/{name}"
    shutil.copytree(VERSION_1, Path(folder, "3"))
    assert gr.restore_params(folder)["w"].tolist() == [-0.25, 0.25]
    save(folder, 4, keep=1)
    assert (gr.latest_checkpoint(folder), value_in(folder)) == (4, 4)
    assert [x.name for x in Path(folder).iterdir()] == ["4"]


THEIRS = {
    "0/notes.txt": b"mine",
    "1/_CHECKPOINT_METADATA": json.dumps({"item_handlers": {"default": "Orbax's"}}).encode(),
    "1/commit_success.txt": b"",
    "2/manifest/metadata": b'{"version": 1}',
    "2/arrays/_METADATA": b"{}",
    "3": b"a plain file",
    "007/x": b"",
    "99/samples/a.png": b"later than every checkpoint",
    "5.orbax-checkpoint-tmp-0/x": b"",
    "tensorboard/events": b"curves",
}


def test_only_what_we_wrote_is_counted_or_deleted(tmp_path):
    put(tmp_path, THEIRS)
    (tmp_path / "4").mkdir()
    with pytest.warns(RuntimeWarning, match="saved by Orbax"):
        assert gr.latest_checkpoint(tmp_path) is None
    for step in range(4):
        with pytest.raises(FileExistsError, match="left alone"):
            save(tmp_path, step, overwrite=True)
    save(tmp_path, 5, keep=1)
    inside = {"5/sample.png": b"beside our files", "5/arrays/mine.npy": b"among them"}
    put(tmp_path, inside)
    save(tmp_path, 6, keep=1, overwrite=True)
    assert gr.latest_checkpoint(tmp_path) == 6
    left = {name: data for name, data in contents(tmp_path).items() if not name.startswith("6/")}
    assert left == THEIRS | inside and (tmp_path / "4").is_dir()


def test_a_linked_checkpoint_is_read_but_never_deleted(tmp_path):
    save(tmp_path / "archive", 5)
    (tmp_path / "run").mkdir()
    (tmp_path / "run" / "5").symlink_to(tmp_path / "archive" / "5")
    assert value_in(tmp_path / "run") == 5
    with pytest.raises(FileExistsError, match="already holds checkpoint 5"):
        save(tmp_path / "run", 4, overwrite=True)
    save(tmp_path / "run", 6, keep=1)
    assert value_in(tmp_path / "archive") == 5


def test_a_bucket(monkeypatch):
    """TensorStore's store in memory has keys, and no folders or renaming, as a bucket has."""
    context = tensorstore.Context()
    monkeypatch.setattr(_storage, "_context", lambda: context)
    bucket = tensorstore.KvStore.open("memory://", context=context).result()
    theirs = {f"run/{name}".encode(): data for name, data in THEIRS.items()}
    theirs |= {b"run/4/": b"", b"run2/5/commit_success.txt": b""}
    for name, data in theirs.items():
        bucket[name] = data
    for name, data in contents(VERSION_1).items():
        bucket[f"run/6/{name}"] = data
    assert gr.latest_checkpoint("memory://run") == 6
    for step in (7, 8, 9):
        save("memory://run", step, keep=2)
    assert [value_in("memory://run/", step) for step in (8, None)] == [8, 9]
    others = [x for x in bucket.list().result() if not x.startswith((b"run/8/", b"run/9/"))]
    assert {name: bucket[name] for name in others} == theirs


def test_overwrite_replaces_a_step_and_goes_back(tmp_path):
    for step in (1, 2, 3, 4):
        save(tmp_path, step)
    with pytest.raises(FileExistsError, match="overwrite=True"):
        save(tmp_path, 2)
    save(tmp_path, 4, value=40, overwrite=True)
    assert value_in(tmp_path) == 40
    save(tmp_path, 2, value=20, overwrite=True)
    assert (gr.latest_checkpoint(tmp_path), value_in(tmp_path), value_in(tmp_path, 1)) == (2, 20, 1)
    assert sorted(x.name for x in tmp_path.iterdir()) == ["1", "2"]


class Killed(BaseException):
    """Nothing handles it, so nothing tidies up."""


@contextlib.contextmanager
def failing(error, at, monkeypatch):
    """Raises `error` in place of the write or deletion numbered `at`."""
    count = itertools.count()

    def guarded(method):
        def call(*args):
            if next(count) == at:
                raise error
            return method(*args)

        return call

    with monkeypatch.context() as patch:
        for name in ("start_writing", "delete"):
            patch.setattr(_storage.Storage, name, guarded(getattr(_storage.Storage, name)))
        yield


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("error", [Killed, OSError])
@pytest.mark.parametrize("step", [2, 3, 4])
def test_a_save_that_stops_anywhere_leaves_the_old_latest_or_the_new(
    step, error, tmp_path, monkeypatch
):
    for number in (1, 2, 3):
        save(tmp_path / "before", number)
    outcomes = set()
    for at in itertools.count():
        folder = shutil.copytree(tmp_path / "before", tmp_path / str(at))
        with failing(error, at, monkeypatch), contextlib.suppress(error):
            save(folder, step, value=-1, keep=1, overwrite=True)
            break
        outcomes.add((gr.latest_checkpoint(folder), float(value_in(folder))))
        save(folder, 5, keep=1)
        assert {name.partition("/")[0] for name in contents(folder)} == {"5"}
    assert outcomes == {(3, 3), (step, -1)}


def test_a_file_that_did_not_arrive_fails_the_save_and_keeps_the_last(tmp_path, monkeypatch):
    save(tmp_path, 1)
    write = _storage.Storage.start_writing
    with monkeypatch.context() as patch, pytest.raises(ValueError, match="missing or cut short"):
        patch.setattr(_storage.Storage, "start_writing", lambda *args: write(*args[:2], b""))
        save(tmp_path, 2, keep=1)
    assert value_in(tmp_path) == 1


def test_metadata_comes_back_as_json(tmp_path):
    given = {"epoch": np.int64(2**40), "at": (1, 2.5), "loss": jnp.float32(0.5), "file": "é\udc80"}
    save(tmp_path, 1, metadata=given)
    save(tmp_path, 2)
    expected = {"epoch": 2**40, "at": [1, 2.5], "loss": 0.5, "file": "é\udc80"}
    assert gr.checkpoint_metadata(tmp_path, 1) == [expected]
    assert gr.checkpoint_metadata(tmp_path) == gr.checkpoint_metadata(VERSION_1.parent) == [None]


def donated():
    x = jnp.ones(2)
    x.delete()
    return x


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"metadata": {"seen": {1}}}, TypeError, r"metadata\['seen'\] is \{1\}"),
        ({"metadata": [{1: 2}]}, TypeError, "strings for keys"),
        ({"overwrite": "no"}, TypeError, "True or False"),
        ({"keep": 0}, ValueError, "keep"),
        ({"step": -1}, ValueError, "step"),
        ({"directory": None}, TypeError, "a path or a URL"),
        ({"directory": "nothing://run"}, ValueError, "gs:// or s3://"),
        ({"directory": "file/run"}, OSError, "Cannot use file/run"),
        ({"state": {"name": "run"}}, TypeError, r"state\['name'\] is str.*metadata="),
        ({"state": {}}, ValueError, "no arrays"),
        ({"state": [jax.ShapeDtypeStruct((), "f")]}, TypeError, "no values"),
        ({"state": [donated()]}, RuntimeError, "donated"),
        ({"state": gr.DistributedGradReducer().init(0.0)}, ValueError, r"gr\.replicate"),
    ],
)
def test_bad_input_writes_nothing(change, error, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("file").touch()
    with pytest.raises(error, match=message):
        gr.save_checkpoint(**{"directory": "run", "state": [np.float32(1)], "step": 1, **change})
    assert [x.name for x in tmp_path.iterdir()] == ["file"]
