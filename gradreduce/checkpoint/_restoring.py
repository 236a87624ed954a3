"""Lays a stored checkpoint out as another state is, a device's block at a time."""

import functools
import math
from collections.abc import Callable, Collection
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from gradreduce.checkpoint import _resetting, _resizing
from gradreduce.checkpoint._leaves import Leaf, data_type, leaves_of, paths_of
from gradreduce.checkpoint._stored import Box, Entry, Stored, shape_of
from gradreduce.checkpoint._switching import plan_switch
from gradreduce.core.dtypes import is_key
from gradreduce.core.placement import nodes, note_as_sharded
from gradreduce.core.varying import Tree
from gradreduce.training._state import TrainState

Fill = Callable[[Box, NDArray[Any]], None]

_ALIGNMENT = 64  # at which a CPU device takes a buffer over without copying it


def restored(stored: Stored, like: Tree, reset_reducer: bool) -> Tree:
    leaves = leaves_of(like)
    switch = plan_switch(like, _sources(like, stored.entries))
    if reset_reducer:
        _resetting.plan_reset(switch, like)
    stored.rename(switch.sources)
    fillers = _resizing.emptied_rows(stored, like)
    afresh = {path for path, x in leaves.items() if _starts_afresh(stored.entries.get(path), x)}
    afresh |= switch.fresh
    resettable = _resetting.resettable(like)
    # Another model has other residuals too, so a leaf that no reset would mend is named first.
    for path in sorted({**leaves, **stored.entries}, key=lambda x: x.startswith(resettable)):
        entry, leaf = stored.entries.get(path), leaves.get(path)
        if not (path in fillers or path in afresh or (entry and leaf and _fits(entry, leaf))):
            if path.startswith(resettable):
                raise _resetting.needs_reset(path, entry, like)
            raise mismatch(f"state{path}", entry, leaf)
    read = {path: x for path, x in leaves.items() if path not in switch.fresh}
    with_rows = {path: x for path, x in read.items() if _has_rows(stored.entries[path], x)}
    _resizing.check_replicas(stored, with_rows)
    _resizing.check_undeclared_axes(stored, read)
    rules = _resizing.merge_rules(stored, like, read) | switch.merged
    sound = functools.cache(functools.partial(_resizing.sound_sites, stored, rules))

    def rebuilt(keys: Any, value: Any) -> Any:
        path = jax.tree_util.keystr(keys)
        if path not in leaves:
            return value
        if path in afresh:
            return value.copy()
        leaf, entry = leaves[path], stored.entries[path]
        if path in fillers:
            return built(leaf, entry, lambda _, out: out.fill(fillers[path]), copies_rows=True)
        count = leaf.replicas if path in with_rows else None
        if entry.per_replica and count == entry.replicas and path not in switch.merged:
            return built(leaf, entry, functools.partial(stored.read, path), has_rows=True)
        fill = functools.partial(
            _resizing.read_one_replica, stored, path, rules[path], count or 1, sound
        )
        return built(leaf, entry, fill, copies_rows=path in with_rows)

    state: Tree = jax.tree.map_with_path(rebuilt, like)
    if not reset_reducer:
        _resetting.check_sparse_windows(stored, like)
    return state


def built(
    leaf: Leaf, entry: Entry, fill: Fill, *, has_rows: bool = False, copies_rows: bool = False
) -> Any:
    """An array like `leaf`. With `copies_rows`, `fill` gives one row for all to copy."""
    element = data_type(np.dtype(entry.dtype) if leaf.is_number else leaf.dtype)

    def blocks(indices: dict[Any, tuple[slice, ...]]) -> Any:
        """Reads each distinct block once. Devices never share memory, as a step may donate it."""
        boxes = {device: leaf.job_box(index, has_rows) for device, index in indices.items()}
        last: tuple[Box, NDArray[Any]] | None = None
        for device in sorted(boxes, key=lambda device: boxes[device][copies_rows:]):
            box, out = boxes[device][copies_rows:], _aligned(shape_of(boxes[device]), element)
            if last is not None and last[0] == box:
                out[...] = last[1]
            elif out.size:
                fill(box, out[0, ...] if copies_rows else out)
                if copies_rows:
                    out[1:] = out[:1]
            last = box, out
            yield device, out

    is_host = not isinstance(leaf.value, jax.Array | jax.ShapeDtypeStruct)
    if leaf.sharding is None or not getattr(leaf.value, "committed", True):
        ((_, data),) = blocks({None: (slice(None),) * len(leaf.shape)})
        if is_host:
            return data.item() if leaf.is_number else data
        array = jax.device_put(data)  # Tied to no device, so it can join any computation.
    else:
        parts = [
            _put(data, device, leaf.sharding.memory_kind)
            for device, data in blocks(leaf.sharding.addressable_devices_indices_map(leaf.shape))
        ]
        shape = leaf.shape + element.shape
        array = jax.make_array_from_single_device_arrays(
            shape, leaf.sharding, parts, dtype=element.dtype
        )
    if leaf.placement is not None and not leaf.declares_rows:
        note_as_sharded(array)
    return jax.random.wrap_key_data(array, dtype=leaf.dtype) if is_key(leaf.dtype) else array


def has_dtype(entry: Entry, leaf: Leaf) -> bool:
    """A Python number takes any of its kind: a fresh state may have 0 where an array was saved."""
    if leaf.is_number and not entry.dtype.startswith("key"):
        return bool(np.dtype(entry.dtype).kind.replace("u", "i") == leaf.dtype.kind)
    return entry.dtype == str(leaf.dtype)


def mismatch(name: str, entry: Entry | None, leaf: Leaf | None) -> ValueError:
    saved = "missing" if entry is None else f"{entry.dtype}{list(entry.shape)}"
    given = "missing"
    if leaf is not None:
        has_rows = leaf.declares_rows if entry is None else _has_rows(entry, leaf)
        given = f"{leaf.dtype}{list(leaf.shape[has_rows:])}"
    return ValueError(
        f"{name} is {saved} in the checkpoint and {given} in the state given. Pass a whole state, "
        f"built with the model and optimizer that were saved. gr.restore_params reads the "
        f"parameters alone."
    )


def _has_rows(entry: Entry, leaf: Leaf) -> bool:
    if leaf.placement is not None:
        return leaf.declares_rows
    return entry.replicas is not None and len(leaf.shape) > len(entry.shape)


def _fits(entry: Entry, leaf: Leaf) -> bool:
    return has_dtype(entry, leaf) and leaf.shape[_has_rows(entry, leaf) :] == entry.shape


def _sources(like: Any, saved: Collection[str]) -> dict[str, str]:
    """The saved path for each path of today. They differ where the first release's states did."""

    def plain(path: str) -> str:  # A reducer's keys ended as an NNX Variable's path does.
        return path.replace(".value", "")

    wanted = paths_of(like)
    renamed = {plain(path): path for path in wanted if path not in saved}
    sources = {(x if x in wanted else renamed.get(plain(x), x)): x for x in saved}
    for prefix, state in nodes(like, lambda node: isinstance(node, TrainState)):
        # The model state at the start of a window was not kept.
        for path in paths_of(state.window_start):
            if source := sources.get(f"{prefix}.model_state{path}"):
                sources.setdefault(f"{prefix}.window_start{path}", source)
        # Parameters that the optimizer freezes were reduced, and so had reducer state.
        unused = tuple(
            plain(f"{prefix}.opt_state.reducer.{field}[{key!r}]")
            for key in (state.layout.unsent if state.layout else ())
            for field in ("compressor", "accumulated")
        )
        sources = {x: sources[x] for x in sources if x in wanted or not plain(x).startswith(unused)}
    return sources


def _starts_afresh(entry: Entry | None, leaf: Leaf) -> bool:
    is_guess = leaf.placement is not None and leaf.placement.is_guess
    has_values = not isinstance(leaf.value, jax.ShapeDtypeStruct)
    return is_guess and has_values and entry is not None and not _fits(entry, leaf)


def _put(data: NDArray[Any], device: Any, memory_kind: str | None) -> jax.Array:
    """It waits, so that the host never holds more than a block or two."""
    array: jax.Array = jax.device_put(data, device)
    if memory_kind not in (None, array.sharding.memory_kind):
        array = jax.device_put(array, array.sharding.with_memory_kind(memory_kind))
    return array.block_until_ready()


def _aligned(shape: tuple[int, ...], element: jax.ShapeDtypeStruct) -> NDArray[Any]:
    shape += element.shape
    size = math.prod(shape) * element.dtype.itemsize
    room = np.empty(size + _ALIGNMENT, np.uint8)
    start = -room.ctypes.data % _ALIGNMENT
    return np.ndarray(shape, element.dtype, room.data, start)
