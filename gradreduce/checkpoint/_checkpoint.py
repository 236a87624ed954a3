"""Saving and restoring training state, on Orbax."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from gradreduce.checkpoint import _version_1 as stored
from gradreduce.core.checks import whole_number
from gradreduce.core.varying import Tree

Directory = str | os.PathLike[str]


def save_checkpoint(
    directory: Directory, state: Any, step: int, *, keep: int | None = None
) -> None:
    """Saves `state` as checkpoint number `step`. Every process must call it.

    It returns when the checkpoint is whole; a save that is killed leaves the earlier ones as
    they were. It needs the `checkpoint` extra, and a directory that all processes share.

    Args:
        directory: The folder that holds a run's checkpoints.
        state: The state of a `TrainStep`, or any pytree of arrays with a leading replica axis.
        step: The checkpoint's number, which must be new.
        keep: If given, only that many of the latest checkpoints are kept.
    """
    ocp = _orbax()
    step = whole_number("step", step, minimum=0)
    keep = None if keep is None else whole_number("keep", keep)
    manifest, arrays = stored.encode(state)
    with _manager(directory, create=True, max_to_keep=keep) as manager:
        latest = manager.latest_step()
        if latest is not None and step <= latest:
            raise FileExistsError(
                f"{os.fspath(directory)} already holds checkpoint {latest}, so {step} would not "
                f"be the latest. Resume from it, or save to another directory."
            )
        items = {"manifest": ocp.args.JsonSave(manifest), "arrays": ocp.args.PyTreeSave(arrays)}
        manager.save(step, args=ocp.args.Composite(**items), force=True)


def latest_checkpoint(directory: Directory) -> int | None:
    """The number of the latest whole checkpoint in `directory`, or None if there is none."""
    return max(_steps(directory), default=None)


def restore_checkpoint(directory: Directory, like: Tree, step: int | None = None) -> Tree:
    """Returns a saved state, laid out as `like`. Every process must call it.

    On the same number of replicas, training continues bit for bit. On another, each replica gets
    the mean of the saved residuals and accumulators; a weighted window keeps its totals.

    Args:
        directory: The folder given to `save_checkpoint`.
        like: A state for the same model and settings, such as a fresh `step.init(params)`.
        step: Which checkpoint; by default the latest.
    """
    ocp = _orbax()
    steps = _steps(directory)
    if not steps or (step is not None and step not in steps):
        raise FileNotFoundError(
            f"{os.fspath(directory)} has no checkpoint{'' if step is None else f' {step}'}; it "
            f"holds {steps}. gr.latest_checkpoint(directory) tells whether there is one."
        )
    step = steps[-1] if step is None else step
    with _manager(directory, create=False) as manager:
        request = ocp.args.Composite(manifest=ocp.args.JsonRestore())
        manifest = manager.restore(step, args=request)["manifest"]
        shardings = stored.shardings_to_read(manifest, like)
        how = {
            name: ocp.RestoreArgs(restore_type=np.ndarray)
            if sharding is None
            else ocp.ArrayRestoreArgs(restore_type=jax.Array, sharding=sharding)
            for name, sharding in shardings.items()
        }
        request = ocp.args.Composite(arrays=ocp.args.PyTreeRestore(restore_args=how))
        return stored.decode(manifest, manager.restore(step, args=request)["arrays"], like)


def _orbax() -> Any:
    try:
        import orbax.checkpoint
    except ImportError as error:
        raise ImportError(
            "Checkpoints need Orbax: pip install orbax-checkpoint, or this package's "
            "'checkpoint' extra."
        ) from error
    return orbax.checkpoint


def _absolute(directory: Directory) -> str:
    path = os.fspath(directory)
    return path if "://" in path else os.path.abspath(os.path.expanduser(path))


def _steps(directory: Directory) -> list[int]:
    path = _absolute(directory)
    if "://" not in path and not os.path.isdir(path):
        return []
    return sorted(found.step for found in _orbax().step.standard_name_format().find_all(path))


@contextlib.contextmanager
def _manager(directory: Directory, **options: Any) -> Iterator[Any]:
    ocp = _orbax()
    settings = ocp.CheckpointManagerOptions(
        enable_async_checkpointing=False, cleanup_tmp_directories=options["create"], **options
    )
    with ocp.CheckpointManager(_absolute(directory), options=settings) as manager:
        yield manager
