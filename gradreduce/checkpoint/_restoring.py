"""Lays a stored checkpoint out as another state is, a device's block at a time."""

import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.sharding import SingleDeviceSharding
from numpy.typing import NDArray

from gradreduce.checkpoint import _resizing
from gradreduce.checkpoint._leaves import Leaf, data_type, leaves_of
from gradreduce.checkpoint._stored import Box, Entry, Stored, shape_of
from gradreduce.core.dtypes import is_key
from gradreduce.core.varying import Tree

Fill = Callable[[Box, NDArray[Any]], None]

_ALIGNMENT = 64  # at which a CPU device takes a buffer over without copying it


def restored(stored: Stored, like: Tree) -> Tree:
    leaves = leaves_of(like)
    sources = _sources(leaves, stored.entries)
    fillers = _resizing.emptied_rows(stored, sources, like)
    for path, leaf in leaves.items():
        entry = stored.entries.get(sources[path])
        if path not in fillers and (entry is None or not _fits(entry, leaf)):
            raise mismatch(f"state{path}", entry, leaf)
    for path in sorted(stored.entries.keys() - sources.values()):
        raise mismatch(f"state{path}", stored.entries[path], None)
    entries = {path: stored.entries[sources[path]] for path in leaves}
    with_rows = {path for path, leaf in leaves.items() if _has_rows(entries[path], leaf)}
    _resizing.check_replicas({path: (entries[path], leaves[path]) for path in with_rows})
    rules = _resizing.merge_rules(stored, sources, like, leaves)

    def rebuilt(keys: Any, value: Any) -> Any:
        path = jax.tree_util.keystr(keys)
        if path not in leaves:
            return value
        leaf, entry, source = leaves[path], entries[path], sources[path]
        if path in fillers:
            return built(leaf, entry, lambda _, out: out.fill(fillers[path]), copies_rows=True)
        count = leaf.replicas if path in with_rows else None
        if entry.per_replica and count == entry.replicas:
            return built(leaf, entry, lambda *at: stored.read(source, *at), has_rows=True)

        def fill(box: Box, out: NDArray[Any]) -> None:
            _resizing.read_one_replica(stored, source, rules[path], count or 1, box, out)

        return built(leaf, entry, fill, copies_rows=path in with_rows)

    state: Tree = jax.tree.map_with_path(rebuilt, like)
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
            jax.block_until_ready(jax.device_put(data, _on(device, leaf)))
            for device, data in blocks(leaf.sharding.addressable_devices_indices_map(leaf.shape))
        ]
        shape = leaf.shape + element.shape
        array = jax.make_array_from_single_device_arrays(
            shape, leaf.sharding, parts, dtype=element.dtype
        )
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
        f"built with the model, optimizer and reducer that were saved. gr.restore_params reads "
        f"the parameters alone."
    )


def _has_rows(entry: Entry, leaf: Leaf) -> bool:
    if leaf.placement is not None:
        return leaf.declares_rows
    return entry.replicas is not None and len(leaf.shape) > len(entry.shape)


def _fits(entry: Entry, leaf: Leaf) -> bool:
    return has_dtype(entry, leaf) and leaf.shape[_has_rows(entry, leaf) :] == entry.shape


def _sources(leaves: dict[str, Leaf], entries: dict[str, Entry]) -> dict[str, str]:
    """Each leaf's stored path, which is its own unless an earlier release named it otherwise."""

    def plain(path: str) -> str:  # A reducer's keys used to end as an NNX Variable's path does.
        return path.replace(".value", "")

    unclaimed = {plain(path): path for path in entries if path not in leaves}
    return {path: path if path in entries else unclaimed.get(plain(path), path) for path in leaves}


def _on(device: Any, leaf: Leaf) -> SingleDeviceSharding:
    return SingleDeviceSharding(device, memory_kind=leaf.sharding.memory_kind)


def _aligned(shape: tuple[int, ...], element: jax.ShapeDtypeStruct) -> NDArray[Any]:
    shape += element.shape
    size = math.prod(shape) * element.dtype.itemsize
    room = np.empty(size + _ALIGNMENT, np.uint8)
    start = -room.ctypes.data % _ALIGNMENT
    return np.ndarray(shape, element.dtype, room.data, start)
