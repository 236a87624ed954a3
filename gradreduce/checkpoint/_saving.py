"""What to store of each leaf, and which blocks of it this process writes."""

import hashlib
import math
import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
from jax import Array
from numpy.typing import NDArray

from gradreduce.checkpoint._leaves import (
    Leaf,
    data_type,
    leaves_of,
    looks_mapped,
    with_one_leading_axis,
    without_replica_axis,
)
from gradreduce.checkpoint._stored import Box, Entry
from gradreduce.core.dtypes import is_key
from gradreduce.core.placement import Held

Digests = dict[str, list[tuple[str, str]]]  # for each path, (box, digest) pairs
Index = tuple[slice, ...]

_COPYING_THREADS = 4  # A copy's time goes into page faults, which several cores take side by side.


class Saving:
    """Leaves that declare their placement are taken at their word.

    Of the others, `replica_axis` says whether they have one. Only those are ever compared.
    """

    def __init__(self, state: Any, replica_axis: bool | None) -> None:
        self.leaves = leaves_of(state)
        for path, leaf in self.leaves.items():
            _check_has_values(path, leaf)
        undeclared = {path: x for path, x in self.leaves.items() if x.placement is None}
        declared = [path for path, x in self.leaves.items() if x.declares_rows]
        # Where the axis may belong to the model, it is kept even if its rows are equal.
        stacked = {} if replica_axis is False else with_one_leading_axis(self.leaves)
        is_mapped = replica_axis or (bool(stacked) and looks_mapped(self.leaves))
        if is_mapped and (others := [path for path in undeclared if path not in stacked]):
            odd = min(others, key=lambda path: len(undeclared[path].shape))
            raise without_replica_axis(odd, undeclared[odd])
        self._with_rows = {*declared, *stacked}
        self._compared = [*stacked] if is_mapped else []
        self._maybe_copies: list[str] = []  # of one array, or else each process's own rows
        if jax.process_count() > 1:
            own = [path for path, x in self.leaves.items() if x.is_local]
            self._compared += [path for path in own if path not in self._with_rows]
            self._maybe_copies = [path for path in own if path in stacked and not is_mapped]
        self.containers = dict(_containers(state, ""))
        self._snapshot: dict[str, list[tuple[Index, NDArray[Any]]]] | None = None

    def take_snapshot(self) -> None:
        """Copies what this process may write to the host, and lets go of the state.

        The state may then be donated or changed, and no later method uses a device.
        """
        shards = [
            (path, index, fetch())
            for path, leaf in self.leaves.items()
            for index, fetch in self._own_shards(path)
            if not (_is_replicated(leaf) and leaf.job_box(index, has_rows=True)[0][0])
        ]

        def copied(shard: tuple[str, Index, NDArray[Any]]) -> NDArray[Any]:
            # On a CPU, NumPy gets a view of the device's buffer. Elsewhere it gets its own copy.
            path, _, data = shard
            is_copy = isinstance(self.leaves[path].value, Array) and data.flags.owndata
            return data if is_copy else data.copy()

        self._snapshot = {path: [] for path in self.leaves}
        with ThreadPoolExecutor(_COPYING_THREADS) as pool:
            # In an exit handler, Python starts no more threads.
            copies = (pool.map if threading.main_thread().is_alive() else map)(copied, shards)
            for (path, index, _), copy in zip(shards, copies, strict=True):
                self._snapshot[path].append((index, copy))
        for path, leaf in self.leaves.items():
            if not leaf.is_number:
                shape = jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=leaf.sharding)
                self.leaves[path] = leaf._replace(value=shape)

    def drop_snapshot(self) -> None:
        """Frees the copies, which the traceback of a failed save would otherwise keep alive."""
        for shards in (self._snapshot or {}).values():
            shards.clear()

    @property
    def total_bytes(self) -> int:
        """Roughly, this process's share."""
        sizes = (
            math.prod(x.shape) * data_type(x.dtype).dtype.itemsize for x in self.leaves.values()
        )
        return int(sum(sizes) // jax.process_count())

    def digests(self) -> Digests:
        def parts(path: str) -> Iterator[tuple[Box, Any]]:
            has_rows = path in self._with_rows and path not in self._maybe_copies
            for box, fetch in self._own_blocks(path, has_rows):
                yield from ((box[1:], row) for row in fetch()) if has_rows else [(box, fetch())]

        return {
            path: sorted({(str(box), _digest(data)) for box, data in parts(path)})
            for path in (*self._compared, *self._maybe_copies)
        }

    def entries(self, digests_by_rank: list[Digests]) -> dict[str, Entry]:
        entries = {}
        for path, leaf in self.leaves.items():
            found = {tuple(pair) for digests in digests_by_rank for pair in digests.get(path, [])}
            differs = len(found) > len({box for box, _ in found})
            if path in self._with_rows:
                once = _is_replicated(leaf) or (path in self._compared and not differs)
                entries[path] = Entry(str(leaf.dtype), leaf.shape[1:], leaf.replicas, not once)
            elif differs:
                raise ValueError(
                    f"state{path} differs between the processes, but is not sharded over them and "
                    f"has no replica axis. Give every leaf one with gr.replicate, or pass each "
                    f"rank's own values as metadata=."
                )
            else:
                entries[path] = Entry(str(leaf.dtype), leaf.shape, None, False)
        first = digests_by_rank[0]
        if all(x[path] == first[path] for x in digests_by_rank for path in self._maybe_copies):
            entries |= self._entries_of_copies()
        return entries

    def blocks(self, entries: dict[str, Entry]) -> Iterator[tuple[str, Box, NDArray[Any]]]:
        """One shard at a time is on the host, and only one process writes each."""
        for path, entry in entries.items():
            leaf = self.leaves[path]
            is_copy = leaf.is_local and entry.stored_shape == leaf.shape
            for box, fetch in self._own_blocks(path, path in self._with_rows):
                if entry.replicas is not None and not entry.per_replica:
                    if box[0][0] == 0:
                        yield path, box[1:], fetch()[0, ...]
                elif not is_copy or not jax.process_index():
                    yield path, box, fetch()

    def _entries_of_copies(self) -> dict[str, Entry]:
        """Arrays that all processes hold alike are stored once, in the shape that each has.

        If all their rows are equal they may be replicas after all, which a pmap state can take.
        """
        copies = {path: self.leaves[path] for path in self._maybe_copies}
        if copies.keys() == self._with_rows and all(map(self._has_equal_rows, copies)):
            return {
                path: Entry(str(x.dtype), x.shape[1:], x.shape[0], True)
                for path, x in copies.items()
            }
        return {path: Entry(str(x.dtype), x.shape, None, False) for path, x in copies.items()}

    def _has_equal_rows(self, path: str) -> bool:
        first: dict[Box, NDArray[np.uint8]] = {}
        for box, fetch in self._own_blocks(path, has_rows=False):
            block = np.ascontiguousarray(fetch())
            rows = block.reshape(len(block), -1).view(np.uint8)
            if not (rows == first.setdefault(box[1:], rows[0].copy())).all():
                return False
        return True

    def _own_blocks(self, path: str, has_rows: bool) -> Iterator[tuple[Box, Any]]:
        for index, fetch in self._own_shards(path):
            yield self.leaves[path].job_box(index, has_rows), fetch

    def _own_shards(self, path: str) -> Iterator[tuple[Index, Callable[..., NDArray[Any]]]]:
        """Where each of this process's shards lies in the leaf, and a function that fetches it."""
        if self._snapshot is not None:
            yield from ((index, lambda x=copy: x) for index, copy in self._snapshot[path])
            return
        leaf = self.leaves[path]
        if not math.prod(leaf.shape):
            return
        if not isinstance(leaf.value, Array):
            yield (slice(None),) * len(leaf.shape), lambda: np.asarray(leaf.value, leaf.dtype)
            return
        data = jax.random.key_data(leaf.value) if is_key(leaf.dtype) else leaf.value
        for shard in data.addressable_shards:
            if shard.replica_id == 0:
                yield shard.index, lambda x=shard.data: _fetched(x)


def _is_replicated(leaf: Leaf) -> bool:
    """Whether the leaf declares that its rows are equal, so that only the first is written."""
    return leaf.placement is not None and leaf.placement.held is Held.REPLICATED


def _fetched(shard: Array) -> NDArray[Any]:
    # An array keeps the host's copy for as long as it lives, so the copy is made of an alias.
    return np.asarray(jax.device_put(shard, shard.sharding, may_alias=True))


def _digest(data: Any) -> str:
    return hashlib.sha256(np.ascontiguousarray(data).reshape(-1).view(np.uint8).data).hexdigest()


def _check_has_values(path: str, leaf: Leaf) -> None:
    if isinstance(leaf.value, jax.ShapeDtypeStruct):
        raise TypeError(f"state{path} is a ShapeDtypeStruct, which has no values to save.")
    if isinstance(leaf.value, Array) and leaf.value.is_deleted():
        raise RuntimeError(
            f"state{path} was donated to an earlier step. Save the state that the step returned."
        )
    if type(leaf.value) is int and not -(2**63) <= leaf.value < 2**63:
        raise ValueError(f"state{path} does not fit in 64 bits. Pass it as metadata=.")


def _containers(node: Any, path: str) -> Iterator[tuple[str, str]]:
    """Paths show dicts with names for keys, and lists. This notes the other plain containers."""
    children, _ = jax.tree.flatten_with_path(node, is_leaf=lambda x: x is not node)
    if children and not children[0][0]:  # A leaf is its own child, with no key.
        return
    if node is None or type(node) is tuple or (type(node) is list and not node):
        yield path, "none" if node is None else type(node).__name__
    elif isinstance(node, Mapping) and not any(isinstance(key, str) for key in node):
        yield path, "dict"
    for key, child in children:
        yield from _containers(child, path + jax.tree_util.keystr(key))
