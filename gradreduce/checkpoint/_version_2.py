"""Writes and reads format version 2: a manifest, and files of raw pieces that it has checksums of.

docs/checkpoints.md describes the fields. A piece is a box of one array, in C order. Each process
writes the shards that it holds, so the pieces follow the mesh that saved them, and any other mesh
reads the pieces that it overlaps. A piece of zeros is in no file.
"""

import hashlib
import json
import math
import re
import secrets
import zlib
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gradreduce.checkpoint import _stored
from gradreduce.checkpoint._storage import Storage, ahead
from gradreduce.checkpoint._stored import Box, Damaged, Entry, Stored, cut, shape_of, within

VERSION = 2
# Each save has a folder of its own, so that it never writes over what a manifest points to.
FILES = re.compile(r"arrays/gradreduce-[0-9a-f]{16}/")

Piece = dict[str, Any]


def new_folder() -> str:
    return f"arrays/gradreduce-{secrets.token_hex(8)}/"


def write_pieces(
    storage: Storage,
    folder: str,
    rank: int,
    blocks: Iterable[tuple[str, Box, NDArray[Any]]],
    total_bytes: int,
) -> dict[str, list[Piece]]:
    """Writes one process's blocks of each leaf, and returns where their pieces went."""
    pieces: dict[str, list[Piece]] = {}

    def files() -> Iterator[tuple[int, bytes]]:
        number, size = 0, 0
        # These views are copied only once, because a copy holds the GIL and so delays training.
        content: list[bytes | memoryview] = []
        for path, box, block in blocks:
            for part in cut(box, block.nbytes // max(1, math.prod(shape_of(box)))):
                raw = np.ascontiguousarray(block[within(part, box)]).reshape(-1).view(np.uint8)
                piece: Piece = {"box": part}
                pieces.setdefault(path, []).append(piece)
                if not raw.max():  # as in every replica's accumulator, between windows
                    continue
                if size + len(raw) > _stored.PIECE_BYTES:
                    yield number, b"".join(content)
                    number, size, content = number + 1, 0, []
                piece.update(file=f"{rank}.{number}", offset=size, bytes=len(raw))
                piece.update(crc32=zlib.crc32(raw.data))
                content.append(raw.data)
                size += len(raw)
            if size and block.nbytes > _stored.PIECE_BYTES:
                content = [b"".join(content)]  # A view would keep all of this block in memory.
        if content:
            yield number, b"".join(content)

    writes = (storage.start_writing(f"{folder}{rank}.{n}", data) for n, data in files())
    for write in ahead(writes, _at_once(total_bytes)):
        storage.wait(write)
    return pieces


def manifest_for(
    folder: str,
    entries: dict[str, Entry],
    pieces_by_rank: list[dict[str, list[Piece]]],
    containers: dict[str, str],
    metadata: list[Any],
) -> dict[str, Any]:
    leaves = {}
    for path, entry in entries.items():
        pieces = [piece for written in pieces_by_rank for piece in written.get(path, [])]
        if sum(math.prod(shape_of(x["box"])) for x in pieces) != math.prod(entry.stored_shape):
            raise ValueError(
                f"The processes do not hold all of state{path} once between them. It must be "
                f"sharded in the same way on every rank."
            )
        leaves[path] = {**entry._asdict(), "pieces": pieces}
    content = {
        "version": VERSION,
        "arrays": folder,
        "leaves": leaves,
        "containers": containers,
        "metadata": metadata,
    }
    return {**content, "checksum": checksum_of(content)}


def checksum_of(manifest: dict[str, Any]) -> str:
    content = {key: value for key, value in manifest.items() if key != "checksum"}
    return hashlib.sha256(json.dumps(content).encode()).hexdigest()


class Version2(Stored):
    def __init__(self, storage: Storage, step: int, manifest: dict[str, Any]) -> None:
        self._storage, self._folder = storage, f"{step}/{manifest['arrays']}"
        leaves = manifest["leaves"]
        self._pieces: dict[str, list[Piece]] = {path: x["pieces"] for path, x in leaves.items()}
        self._at_once = _at_once(sum(piece["bytes"] for _, piece in self._filed_pieces()))
        self.entries = {
            path: Entry(leaf["dtype"], tuple(leaf["shape"]), leaf["replicas"], leaf["per_replica"])
            for path, leaf in leaves.items()
        }
        self.containers, self.metadata = manifest["containers"], manifest["metadata"]
        self.identity = manifest["arrays"]

    def rename(self, sources: dict[str, str]) -> None:
        super().rename(sources)
        self._pieces = {path: self._pieces[source] for path, source in sources.items()}

    def read(self, path: str, box: Box, out: NDArray[Any]) -> None:
        needed = []
        for piece in self._pieces[path]:
            if (shared := _overlap(piece["box"], box)) is not None and "file" in piece:
                needed.append((path, piece))
            elif shared is not None:
                out[within(shared, box)] = np.zeros(out.itemsize, np.uint8).view(out.dtype)[0]
        for piece, data in self._checked(needed):
            shared = _overlap(piece["box"], box) or ()
            values = np.frombuffer(data, out.dtype)
            values = values.reshape(shape_of(piece["box"]) + out.shape[len(box) :])
            out[within(shared, box)] = values[within(shared, piece["box"])]

    def verify(self, part: int = 0, parts: int = 1) -> None:
        for _ in self._checked(self._filed_pieces()[part::parts]):
            pass

    def verify_lengths(self) -> None:
        last = {piece["file"]: (path, piece) for path, piece in self._filed_pieces()}
        ends = ((path, x, x["offset"] + x["bytes"]) for path, x in last.values())
        for path, piece, reading in ahead(
            ((path, x, self._start(x, end - 1, end)) for path, x, end in ends), 64
        ):
            self._finish(path, piece, reading)

    def _filed_pieces(self) -> list[tuple[str, Piece]]:
        return [
            (path, piece)
            for path, pieces in self._pieces.items()
            for piece in pieces
            if "file" in piece
        ]

    def _checked(self, pieces: list[tuple[str, Piece]]) -> Iterator[tuple[Piece, bytes]]:
        started = (
            (path, x, self._start(x, x["offset"], x["offset"] + x["bytes"])) for path, x in pieces
        )
        for path, piece, reading in ahead(started, self._at_once):
            data = self._finish(path, piece, reading)
            if zlib.crc32(data) != piece["crc32"]:
                raise Damaged(f"state{path} fails its checksum in {self._file(piece)}.")
            yield piece, data

    def _start(self, piece: Piece, start: int, stop: int) -> Any:
        return self._storage.start_reading(self._folder + piece["file"], slice(start, stop))

    def _finish(self, path: str, piece: Piece, reading: Any) -> bytes:
        data = self._storage.finish_reading(reading)
        if data is None:
            raise Damaged(f"{self._file(piece)}, which holds state{path}, is missing or cut short.")
        return data

    def _file(self, piece: Piece) -> str:
        return self._storage.path(self._folder + piece["file"])


def _overlap(first: Box, second: Box) -> Box | None:
    box = tuple((max(a, c), min(b, d)) for (a, b), (c, d) in zip(first, second, strict=True))
    return box if all(start < stop for start, stop in box) else None


def _at_once(total_bytes: int) -> int:
    """How many transfers to keep under way: a bucket needs many, and each takes memory."""
    return min(max(total_bytes // (32 * _stored.PIECE_BYTES), 1), 16)
