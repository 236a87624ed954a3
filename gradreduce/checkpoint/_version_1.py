"""Reads format version 1, which Orbax wrote: a manifest, and Zarr arrays in an OCDBT database.

The manifest has `version`, `replicas`, and for each leaf's path its `dtype`, one replica's
`shape`, `per_replica` and the name of its `array` (None if it is empty). There are no checksums.
"""

import contextlib
import json
import re
from collections.abc import Iterator
from typing import Any

from numpy.typing import NDArray

from gradreduce.checkpoint._storage import Storage, is_unreachable, reason, tensorstore
from gradreduce.checkpoint._stored import Box, Damaged, Entry, Stored, cut, whole, within

ORBAX_RECORD = "_CHECKPOINT_METADATA"
# What Orbax wrote beside the manifest and the commit mark.
FILES = re.compile(
    r"arrays/(_METADATA$|_sharding$|manifest\.ocdbt$|d/|array_metadatas/|ocdbt\.process_\d+/)"
    rf"|(arrays|manifest)/commit_success\.txt$|{ORBAX_RECORD}$"
)


def has_our_items(record: bytes | None) -> bool:
    """Whether Orbax's record of a checkpoint lists the two items that this format has."""
    try:
        return set(json.loads(record or b"")["item_handlers"]) == {"arrays", "manifest"}
    except (ValueError, KeyError, TypeError):
        return False


class Version1(Stored):
    def __init__(self, storage: Storage, step: int, manifest: dict[str, Any]) -> None:
        self._storage, self._folder = storage, f"{step}/arrays"
        self._arrays: dict[str, Any] = {}
        leaves, replicas = manifest["leaves"], int(manifest["replicas"])
        self._names = {path: leaf["array"] for path, leaf in leaves.items()}
        self.entries = {
            path: Entry(leaf["dtype"], tuple(leaf["shape"]), replicas, leaf["per_replica"])
            for path, leaf in leaves.items()
        }
        self.containers = {}
        self.identity = repr(storage.read(f"{step}/{ORBAX_RECORD}"))
        # Only the folders that its processes wrote to tell how many there were.
        writers = re.findall(r"process_(\d+)", " ".join(storage.keys_in(self._folder)))
        self.metadata = [None] * (1 + max(map(int, writers), default=0))

    def rename(self, sources: dict[str, str]) -> None:
        super().rename(sources)
        self._names = {path: self._names[source] for path, source in sources.items()}

    def read(self, path: str, box: Box, out: NDArray[Any]) -> None:
        for part in cut(box, out.itemsize):
            out[within(part, box)] = self._part(path, part)

    def verify(self, part: int = 0, parts: int = 1) -> None:
        for path, entry in list(self.entries.items())[part::parts]:
            for box in cut(whole(entry.stored_shape), item_bytes=4):
                self._part(path, box)

    def _part(self, path: str, box: Box) -> Any:
        with self._reading(path):
            if path not in self._arrays:
                self._arrays[path] = self._open(self._names[path])
            return self._arrays[path][tuple(slice(*span) for span in box)].read().result()

    def _open(self, name: str) -> Any:
        base = (self._storage.kvstore / f"{self._folder}/").spec().to_json()
        database = {"driver": "ocdbt", "base": base, "path": f"{name}/"}
        spec = {"driver": "zarr", "kvstore": database, "fill_missing_data_reads": False}
        return tensorstore().open(spec, read=True, context=self._storage.context).result()

    @contextlib.contextmanager
    def _reading(self, path: str) -> Iterator[None]:
        try:
            yield
        except (ValueError, IndexError) as error:
            kind = OSError if is_unreachable(error) else Damaged
            where = self._storage.path(self._folder)
            raise kind(f"state{path} cannot be read from {where}: {reason(error)}") from error
