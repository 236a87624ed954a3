"""`gradreduce export`: writes a checkpoint's parameters and model state as a safetensors file."""

import argparse
import contextlib
import functools
import os
import re
import sys
import tempfile
import textwrap
import warnings
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gradreduce.checkpoint._checkpoint import _read
from gradreduce.checkpoint._params import model_leaves, read_data
from gradreduce.checkpoint._ranks import Ranks
from gradreduce.checkpoint._storage import Storage
from gradreduce.checkpoint._stored import Stored
from gradreduce.cli._options import integer_from

Tensors = dict[str, NDArray[Any]]

_DESCRIPTION = """\
Write the parameters in a checkpoint as a safetensors file. Each tensor is named by its path, joined
by dots, as in layers.0.weight. Model state, such as batch statistics, is written too, under
model_state or batch_stats. It needs neither the model's code nor a job."""

_PATH_PART = re.compile(r"\.\w+|\[.*?\]")  # one attribute, key or index of a leaf's path


def define_export(parser: argparse.ArgumentParser) -> None:
    parser.description = _DESCRIPTION
    parser.set_defaults(handler=functools.partial(_export, parser))
    parser.add_argument(
        "checkpoints",
        metavar="CHECKPOINTS",
        help="the folder or URL given to gr.save_checkpoint, or one numbered folder in it",
    )
    parser.add_argument("output", metavar="FILE", help="the file to write or replace")
    parser.add_argument(
        "--step", type=integer_from(0), metavar="N", help="which checkpoint (default: the latest)"
    )


def _export(parser: argparse.ArgumentParser, options: argparse.Namespace) -> int:
    try:
        _check_installed()
        output = _writable(options.output)
        directory, step = _located(options.checkpoints, options.step)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", RuntimeWarning)
            # gr.restore_params reads in the same way, but gives no model state and no step number.
            step, (tensors, notes) = _read(Ranks(parser.prog), directory, step, _contents)
        for warning in caught:
            print(f"{parser.prog}: {warning.message}", file=sys.stderr)
        _write(tensors, output)
    except (ImportError, MemoryError, OSError, ValueError) as error:
        parser.exit(2, f"{parser.prog}: {' '.join(str(error).splitlines())}\n")
    count = f"{len(tensors):,} tensor{'' if len(tensors) == 1 else 's'}"
    size = f"{output.stat().st_size:,} bytes"
    print(f"Wrote {count} of checkpoint {step} to {options.output} ({size}).", *notes, sep="\n")
    return 0


def _check_installed() -> None:
    """The package is imported only where it is used, so that no other command needs it."""
    try:
        import safetensors.numpy  # noqa: F401
    except ImportError as error:
        raise ImportError(
            "Exporting needs safetensors: pip install safetensors, or this package's 'export' "
            "extra."
        ) from error


def _writable(name: str) -> Path:
    """The file that `name` leads to. It is checked first, because reading can take minutes."""
    path = Path(os.path.realpath(os.path.expanduser(name)))
    if "://" in name:
        fault = "it is a URL. Export to a local file, and upload that"
    elif name.endswith(("/", os.sep)) or (path.exists() and not path.is_file()):
        fault = "it is a folder or a device. Name a file, such as model.safetensors"
    elif not path.parent.is_dir():
        fault = f"there is no folder {path.parent}"
    elif path.exists() and path.suffix != ".safetensors" and any(map(_is_checkpoint, path.parents)):
        fault = "it is part of a checkpoint. Name a new file, such as model.safetensors"
    elif not all(os.access(x, os.W_OK) for x in (path.parent, path) if x.exists()):
        fault = "it or its folder is read-only"
    else:
        return path
    raise OSError(f"Cannot write {name}: {fault}.")


def _is_checkpoint(folder: Path) -> bool:
    return (folder / "manifest" / "metadata").exists()


def _located(checkpoints: str, step: int | None) -> tuple[str, int | None]:
    """The directory and the step to read, where `checkpoints` may be one step's own folder."""
    storage = Storage(checkpoints or os.curdir)
    if not storage.glob("manifest/metadata"):
        return storage.name, step
    folder = os.path.realpath(storage.root) if storage.root else checkpoints.rstrip("/")
    directory, name = os.path.split(folder)
    # A folder named 007 must not lead to its neighbour 7.
    if not name.isdecimal() or name != str(int(name)):
        raise ValueError(
            f"{checkpoints} is one checkpoint, so it must be named by its step number, as in "
            f"{os.path.join(directory, '100')}. Rename it."
        )
    if step not in (None, int(name)):
        raise ValueError(f"{checkpoints} is checkpoint {name}, but --step is {step}.")
    return directory, int(name)


def _contents(stored: Stored) -> tuple[Tensors, list[str]]:
    """The tensors by name, and what the user should be told about them."""
    paths: dict[str, str] = {}
    for path, keys in model_leaves(stored).items():
        name = ".".join(map(str, keys)) if keys else "params"
        if name in paths or name == "__metadata__":
            other = f"state{paths[name]}" if name in paths else "the file's own metadata"
            raise ValueError(
                f"{other} and state{path} would both be named {name}. Read the parameters with "
                f"gr.restore_params, and write them under names of your own."
            )
        paths[name] = path
    notes = []
    # If every leaf of the state has the same leading axis, that may be one of the model's own.
    if not all(entry.per_replica for entry in stored.entries.values()) and (
        stacked := [name for name, path in paths.items() if stored.entries[path].per_replica]
    ):
        notes.append(f"Stacked along a first axis, as each replica has its own: {_listed(stacked)}")
    if others := _other_parts(stored.entries, paths.values()):
        notes.append(f"Left out: {_listed(others)}")
    return {name: _tensor(stored, path) for name, path in paths.items()}, notes


def _other_parts(paths: Collection[str], exported: Collection[str]) -> list[str]:
    """The largest parts of the state of which nothing is exported."""

    def ancestors(path: str) -> list[str]:
        return [path[: part.end()] for part in _PATH_PART.finditer(path)]

    used = {ancestor for path in exported for ancestor in ancestors(path)}
    others = (next((x for x in ancestors(path) if x not in used), None) for path in paths)
    return [f"state{part}" for part in dict.fromkeys(others) if part]


def _listed(names: Iterable[str]) -> str:
    return textwrap.shorten(", ".join(names), width=400, placeholder=" and more")


def _tensor(stored: Stored, path: str) -> NDArray[Any]:
    import safetensors.numpy

    data = read_data(stored, path)
    try:  # The library knows which dtypes it takes, but its error does not name the tensor.
        safetensors.numpy.save({"trial": np.zeros(1, data.dtype)})
    except safetensors.SafetensorError as error:
        raise ValueError(
            f"state{path} is {data.dtype}, which safetensors cannot hold. Read the parameters with "
            f"gr.restore_params, and cast it."
        ) from error
    return data


def _write(tensors: Tensors, output: Path) -> None:
    """Writes a file beside `output` and renames it, so a failure leaves `output` as it was."""
    import safetensors.numpy

    try:
        with tempfile.TemporaryDirectory(prefix=".gradreduce-", dir=output.parent) as folder:
            draft = Path(folder, "unfinished")
            # safetensors makes a file that only its owner can read. The result should have the
            # permissions of the file that it replaces, or else those of any new file.
            draft.touch()
            mode = (output if output.exists() else draft).stat().st_mode
            safetensors.numpy.save_file(tensors, draft)
            with draft.open("rb+") as file:
                os.fsync(file.fileno())
            with contextlib.suppress(OSError):  # Some file systems have no permissions.
                draft.chmod(mode)
            draft.replace(output)
    except (OSError, safetensors.SafetensorError) as error:
        raise OSError(f"Cannot write {output}: {getattr(error, 'strerror', error)}") from error
