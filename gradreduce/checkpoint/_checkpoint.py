"""Saving and restoring training state."""

import contextlib
import dataclasses
import functools
import json
import warnings
from collections.abc import Callable
from typing import Any, Literal, NamedTuple, TypeVar, overload

import jax
import numpy as np

from gradreduce.checkpoint import _params, _version_2
from gradreduce.checkpoint._background import (
    BackgroundSave,
    wait_before_reading,
    wait_before_saving,
)
from gradreduce.checkpoint._folder import Folder
from gradreduce.checkpoint._ranks import Ranks, whoever_calls, whole_job
from gradreduce.checkpoint._restoring import restored
from gradreduce.checkpoint._saving import Saving
from gradreduce.checkpoint._storage import Directory
from gradreduce.checkpoint._stored import Damaged, Stored
from gradreduce.core.checks import whole_number
from gradreduce.core.varying import Tree
from gradreduce.training import check_agreement

T = TypeVar("T")


class _Settings(NamedTuple):
    """The arguments of a save on which all ranks must agree."""

    step: int
    keep: int | None
    overwrite: bool
    replica_axis: bool | None
    wait: bool


@overload
def save_checkpoint(
    directory: Directory,
    state: Any,
    step: int,
    *,
    keep: int | None = None,
    metadata: Any = None,
    overwrite: bool = False,
    replica_axis: bool | None = None,
    wait: Literal[False],
) -> BackgroundSave: ...


@overload
def save_checkpoint(
    directory: Directory,
    state: Any,
    step: int,
    *,
    keep: int | None = None,
    metadata: Any = None,
    overwrite: bool = False,
    replica_axis: bool | None = None,
    wait: bool = True,
) -> BackgroundSave | None: ...


def save_checkpoint(
    directory: Directory,
    state: Any,
    step: int,
    *,
    keep: int | None = None,
    metadata: Any = None,
    overwrite: bool = False,
    replica_axis: bool | None = None,
    wait: bool = True,
) -> BackgroundSave | None:
    """Saves `state` as checkpoint number `step`. Every process must call it.

    By default it returns None when the checkpoint is whole. A save that is killed leaves the
    earlier ones as they were. It needs the `checkpoint` extra, and a directory that all processes
    share.

    Args:
        directory: The folder, or the gs:// or s3:// URL, that holds a run's checkpoints.
        state: The state of a `TrainStep`, a pytree of arrays with a leading replica axis, or a
            pytree of global arrays.
        step: The checkpoint's number, which must be above all that are there.
        keep: If given, only that many of the latest checkpoints are kept.
        metadata: This rank's own JSON value, such as its position in the data.
        overwrite: Whether to replace the checkpoints numbered `step` or higher.
        replica_axis: For arrays outside a `TrainStep`'s or a reducer's state, whether their
            leading axis holds the replicas, as under pmap. By default it is taken to if they all
            have one row on each device. Pass False for a model that is sharded in just that way.
        wait: If False, the call returns as soon as it has copied the state to the host, and a
            thread writes the copy. The result's `wait()` returns when the checkpoint is whole. A
            failure is raised there, or else by the next save, or else fails the program's exit.

    >>> import tempfile
    >>> run = tempfile.TemporaryDirectory()
    >>> state = {"params": {"w": jnp.ones(3)}, "count": jnp.int32(5)}
    >>> gr.save_checkpoint(run.name, state, 5, keep=2)
    >>> gr.latest_checkpoint(run.name)
    5
    >>> saving = gr.save_checkpoint(run.name, state, 6, wait=False)  # Training may go on now.
    >>> saving.wait()
    """
    ranks = whole_job("save_checkpoint()")

    def prepare() -> tuple[Any, Any]:
        wait_before_saving()
        settings = _Settings(
            whole_number("step", step, minimum=0),
            None if keep is None else whole_number("keep", keep),
            _flag("overwrite", overwrite),
            None if replica_axis is None else _flag("replica_axis", replica_axis),
            _flag("wait", wait),
        )
        folder, saving, own = (
            Folder(directory),
            Saving(state, settings.replica_axis),
            _as_json(metadata),
        )
        if not wait:
            saving.take_snapshot()
        return (folder, saving), (settings, own)

    (folder, saving), reports = ranks.share(prepare)
    agreed = _Settings(*_agreed([settings for settings, _ in reports]))
    check_agreement(state, name="state")
    ranks = dataclasses.replace(ranks, in_background=not agreed.wait)
    save = functools.partial(_save, ranks, folder, saving, agreed, [value for _, value in reports])
    if not agreed.wait:
        return BackgroundSave(f"checkpoint {agreed.step} in {folder.name}", save)
    save()
    return None


def _save(
    ranks: Ranks, folder: Folder, saving: Saving, settings: _Settings, metadata: list[Any]
) -> None:
    """Does all of a save that touches the storage."""
    step, keep, overwrite = settings.step, settings.keep, settings.overwrite
    with contextlib.ExitStack() as held:
        held.callback(saving.drop_snapshot)
        ranks.on_first(lambda: held.enter_context(folder.storage.locked()))
        arrays = ranks.on_first(lambda: folder.begin(step, overwrite))
        manifest = _write(ranks, folder, saving, step, arrays, metadata)

        def finish() -> None:
            folder.commit(step, manifest)
            folder.prune(step, keep, overwrite)

        ranks.on_first(finish)


def _write(
    ranks: Ranks, folder: Folder, saving: Saving, step: int, arrays: str, metadata: list[Any]
) -> dict[str, Any]:
    """Has each rank write its blocks into the folder `arrays`, and returns the manifest."""
    try:
        if not ranks.see_alike(folder.name, lambda: folder.has_begun(step, arrays)):
            raise folder.storage.other_writer()
        entries = saving.entries(ranks.gather(saving.digests))
        pieces = ranks.gather(
            lambda: _version_2.write_pieces(
                folder.storage,
                f"{step}/{arrays}",
                ranks.own,
                saving.blocks(entries),
                saving.total_bytes,
            )
        )
        return _version_2.manifest_for(arrays, entries, pieces, saving.containers, metadata)
    except Exception:
        if not ranks.own:
            folder.abandon(step, arrays)
        raise


def latest_checkpoint(directory: Directory) -> int | None:
    """The number of the latest whole checkpoint in `directory`, or None if there is none.

    It reads the checkpoint through, and passes over a damaged one with a warning. In a job, call
    it on every rank: they then share the reading, and check that they see the same folder.

    >>> gr.latest_checkpoint("no-such-run") is None
    True
    """
    wait_before_reading()
    ranks = whoever_calls("latest_checkpoint()")
    try:
        latest = _read(ranks, directory, None, lambda x: x.verify(ranks.own, ranks.count))[0]
    except FileNotFoundError:
        latest = None
    except Damaged as error:
        message = f"{directory} holds no whole checkpoint. In the latest, {error}"
        warnings.warn(message, RuntimeWarning, stacklevel=2)
        return None
    if message := ranks.on_first(lambda: Folder(directory).overlooked(latest)):
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    return latest


def restore_checkpoint(
    directory: Directory, like: Tree, step: int | None = None, *, reset_reducer: bool = False
) -> Tree:
    """Returns a saved state, laid out as `like`. Every process must call it.

    On the same number of replicas, training continues bit for bit. On another, each replica gets
    the mean of the saved residuals and accumulators; a weighted window keeps its totals.

    Args:
        directory: The folder given to `save_checkpoint`.
        like: A state for the same model and settings, such as a fresh `step.init(params)`, on any
            mesh. Its values are not read, so its leaves may be `jax.ShapeDtypeStruct`s.
        step: Which checkpoint. By default the latest whole one, with a warning for any later.
        reset_reducer: Whether to take the residuals, accumulators and loss scale from `like`,
            which then needs real arrays. This allows another compressor, accumulation or loss
            scale. The saved residuals and any unfinished window are dropped.

    >>> import tempfile
    >>> run = tempfile.TemporaryDirectory()
    >>> gr.save_checkpoint(run.name, gr.replicate({"w": 1.5}), 1)
    >>> gr.restore_checkpoint(run.name, gr.replicate({"w": 0.0}, jax.devices()[:2]))["w"].tolist()
    [1.5, 1.5]

    >>> def train_step(**options):
    ...     reducer = gr.DistributedGradReducer(**options)
    ...     return gr.TrainStep(lambda w, x: w * x.sum(), optax.adam(0.1), reducer)
    >>> gr.save_checkpoint(run.name, train_step().init(2.5), 2)
    >>> step = train_step(compression="2bit", accumulation_steps=4)
    >>> float(step.params(gr.restore_checkpoint(run.name, step.init(0.0), reset_reducer=True)))
    2.5
    """
    wait_before_reading()
    ranks = whole_job("restore_checkpoint()")
    resets = ranks.gather(lambda: _flag("reset_reducer", reset_reducer))
    if len(set(resets)) > 1:
        raise ValueError(f"Every rank must pass the same reset_reducer; they passed {resets}.")
    return _read(ranks, directory, step, lambda stored: restored(stored, like, resets[0]))[1]


def checkpoint_metadata(directory: Directory, step: int | None = None) -> list[Any]:
    """The `metadata` that each rank saved, in rank order. It needs no job.

    Without `step` it reads the latest checkpoint through, to be sure that it is the one that
    `restore_checkpoint` would return.

    >>> import tempfile
    >>> run = tempfile.TemporaryDirectory()
    >>> gr.save_checkpoint(run.name, {"w": jnp.ones(3)}, 1, metadata={"examples": 64})
    >>> gr.checkpoint_metadata(run.name)
    [{'examples': 64}]
    """

    def metadata(stored: Stored) -> list[Any]:
        if step is None:
            stored.verify()
        return stored.metadata

    wait_before_reading()
    return _read(Ranks("checkpoint_metadata()"), directory, step, metadata)[1]


def restore_params(directory: Directory, step: int | None = None, *, like: Any = None) -> Any:
    """The saved parameters alone, as `step.params` gives them. It needs no optimizer or job.

    Args:
        directory: The folder given to `save_checkpoint`.
        step: Which checkpoint. By default the latest whose parameters are whole.
        like: The parameters' tree, of arrays or `jax.ShapeDtypeStruct`s, whose classes and
            shardings the result takes. Without it the result is NumPy arrays in dicts, lists and
            tuples, and the state must have had a field or key named "params".

    >>> import tempfile
    >>> run = tempfile.TemporaryDirectory()
    >>> step = gr.TrainStep(lambda params, x: (params["w"] * x).sum(), optax.adam(0.1))
    >>> gr.save_checkpoint(run.name, step.init({"w": jnp.ones(2)}), 0)
    >>> gr.restore_params(run.name)
    {'w': array([1., 1.], dtype=float32)}
    """

    def params(stored: Stored) -> Any:
        return (
            _params.params_as_saved(stored) if like is None else _params.params_like(stored, like)
        )

    wait_before_reading()
    return _read(Ranks("restore_params()"), directory, step, params)[1]


def _read(
    ranks: Ranks, directory: Directory, step: int | None, read: Callable[[Stored], T]
) -> tuple[int, T]:
    """Reads checkpoint `step`, or else the latest in which `read` meets no damage."""

    def prepare() -> tuple[Folder, int | None]:
        return Folder(directory), None if step is None else whole_number("step", step, minimum=0)

    folder, asked = ranks.share(prepare)
    if len(set(asked)) > 1:
        raise ValueError(f"The ranks asked for different checkpoints, in rank order {asked}.")
    steps = ranks.see_alike(folder.name, folder.steps)
    if not steps or (step is not None and step not in steps):
        advice = ranks.on_first(lambda: folder.overlooked(max(steps, default=None)))
        raise FileNotFoundError(
            f"{folder.name} has no checkpoint{'' if step is None else f' {step}'}; it holds "
            f"{steps}. {advice or 'gr.latest_checkpoint(directory) tells whether there is one.'}"
        )

    def attempt(number: int) -> T:
        stored = ranks.share(lambda: (folder.open(number), None))[0]
        ranks.see_alike(folder.name, lambda: stored.identity)
        return ranks.share(lambda: (read(stored), None))[0]

    damage = {}
    for number in reversed(steps) if step is None else asked[:1]:
        try:
            result = attempt(number)
        except Damaged as error:
            damage[number] = str(error)  # not the error, whose frames hold what was read
            continue
        for skipped, fault in damage.items():
            message = f"Checkpoint {skipped} is damaged, so {number} is used instead. {fault}"
            warnings.warn(message, RuntimeWarning, stacklevel=3)
        return number, result
    raise Damaged(f"{damage[max(damage)]} Checkpoint {max(damage)} is damaged, of {steps}.")


def _agreed(settings_by_rank: list[Any]) -> Any:
    for rank, settings in enumerate(settings_by_rank):
        if settings != settings_by_rank[0]:
            raise ValueError(
                f"Every rank must save with the same step, keep, overwrite, replica_axis and wait, "
                f"but rank {rank} has {settings} and rank 0 has {settings_by_rank[0]}."
            )
    return settings_by_rank[0]


def _flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name} must be True or False; got {value!r}.")
    return bool(value)


def _as_json(value: Any, name: str = "metadata") -> Any:
    """Refuses what would come back as something else. Tuples and arrays come back as lists."""
    if isinstance(value, np.generic | np.ndarray | jax.Array):
        value = value.tolist()
    if isinstance(value, list | tuple):
        return [_as_json(item, f"{name}[{index}]") for index, item in enumerate(value)]
    if isinstance(value, dict) and all(isinstance(key, str) for key in value):
        return {key: _as_json(item, f"{name}[{key!r}]") for key, item in value.items()}
    if value is None or isinstance(value, str | int | float):
        return json.loads(json.dumps(value))
    raise TypeError(
        f"{name} is {value!r:.80}, but metadata holds only numbers, strings, None, lists, and "
        f"dicts with strings for keys. Convert it."
    )
