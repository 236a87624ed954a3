"""Files on a disk or in a bucket, through TensorStore. A write is atomic and durable."""

import collections
import contextlib
import itertools
import os
import re
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

T = TypeVar("T")
Directory = str | os.PathLike[str]

# TensorStore raises ValueError for everything, and leads the message with one of these where the
# storage is at fault and not what is stored.
_UNREACHABLE = re.compile(
    "PERMISSION_DENIED|UNAUTHENTICATED|UNAVAILABLE|DEADLINE_EXCEEDED|RESOURCE_EXHAUSTED|ABORTED"
)


def tensorstore() -> Any:
    try:
        import tensorstore
    except ImportError as error:
        raise ImportError(
            "Checkpoints need TensorStore: pip install tensorstore, or this package's "
            "'checkpoint' extra."
        ) from error
    return tensorstore


class Storage:
    """The files under one directory, named by their paths within it."""

    def __init__(self, directory: Directory) -> None:
        if not isinstance(directory, str | os.PathLike) or not os.fspath(directory):
            raise TypeError(f"directory must be a path or a URL; got {directory!r}.")
        self.name = os.fspath(directory)
        self._root = None if "://" in self.name else os.path.abspath(os.path.expanduser(self.name))
        self.context = _context()
        spec = {"driver": "file", "path": f"{self._root}/"} if self._root else self.path("")
        try:
            self.kvstore = tensorstore().KvStore.open(spec, context=self.context).result()
        except ValueError as error:
            raise ValueError(
                f"Checkpoints go in a folder, or under a gs:// or s3:// URL. {reason(error)}"
            ) from error

    def path(self, key: str) -> str:
        return f"{self.name.rstrip('/')}/{key}"

    def keys(self, first: str, end: str) -> list[str]:
        """The files at any depth whose names sort from `first` up to `end`."""
        found = self.wait(self.kvstore.list(tensorstore().KvStore.KeyRange(first, end)))
        return [os.fsdecode(key) for key in found]

    def keys_in(self, folder: str) -> list[str]:
        """The files in `folder`, named from there. Unlike `keys`, it follows a link."""
        if self._root is not None and not os.path.isdir(f"{self._root}/{folder}"):
            return []
        return [os.fsdecode(key) for key in self.wait((self.kvstore / f"{folder}/").list())]

    def read(self, key: str) -> bytes | None:
        return self.finish_reading(self.start_reading(key))

    def start_reading(self, key: str, part: slice | None = None) -> Any:
        return self.kvstore.read(key, byte_range=part)

    def finish_reading(self, reading: Any) -> bytes | None:
        """None if the file is missing, or ends before the part does."""
        if str(reading.exception()).startswith("OUT_OF_RANGE"):
            return None
        result = self.wait(reading)
        return result.value if result.state == "value" else None

    def write(self, key: str, data: bytes) -> None:
        self.wait(self.start_writing(key, data))

    def start_writing(self, key: str, data: bytes) -> Any:
        return self.kvstore.write(key, data)

    def delete(self, key: str) -> None:
        """Deletes a file, or with a final slash a folder, and the folders that this empties."""
        if key.endswith("/"):
            self.wait((self.kvstore / key).delete_range(tensorstore().KvStore.KeyRange()))
        else:
            self.wait(self.kvstore.write(key, None))
        while self._root is not None and (key := os.path.dirname(key)):
            with contextlib.suppress(OSError):
                os.rmdir(f"{self._root}/{key}")

    def wait(self, future: Any) -> Any:
        try:
            return future.result()
        except ValueError as error:
            raise OSError(f"Cannot use {self.name} for checkpoints: {reason(error)}") from error


def is_unreachable(error: Exception) -> bool:
    return bool(_UNREACHABLE.match(str(error)))


def reason(error: Exception) -> str:
    """TensorStore's message, less its specs and source lines."""
    return re.split(r" \[(?:source locations|tensorstore_spec)", str(error))[0]


def ahead(started: Iterable[T], count: int) -> Iterator[T]:
    """Yields what a lazy iterable starts, while up to `count` of those are under way."""
    started = iter(started)
    waiting = collections.deque(itertools.islice(started, count))
    while waiting:
        yield waiting.popleft()
        waiting.extend(itertools.islice(started, 1))


def _context() -> Any:
    # No file has two writers, and many network file systems have no locks.
    return tensorstore().Context({"file_io_locking": {"mode": "none"}})
