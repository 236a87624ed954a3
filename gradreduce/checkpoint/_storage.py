"""Files on a disk or in a bucket, through TensorStore. A write is atomic and durable."""

import collections
import contextlib
import glob
import itertools
import os
import re
import sys
import urllib.parse
from collections.abc import Iterable, Iterator
from pathlib import Path, PurePosixPath
from typing import Any, TypeVar

from gradreduce.checkpoint import _disk

T = TypeVar("T")
Directory = str | os.PathLike[str]

# TensorStore raises ValueError for everything, and leads the message with one of these where the
# storage is at fault and not what is stored.
_UNREACHABLE = re.compile(
    "PERMISSION_DENIED|UNAUTHENTICATED|UNAVAILABLE|DEADLINE_EXCEEDED|RESOURCE_EXHAUSTED|ABORTED"
)
# On a disk, a write fails like this if another job's save has cleared its temporary file or folder.
_SWEPT_AWAY = re.compile("NOT_FOUND: Failed to (rename|create|open)")
# pathlib and os.path turn "gs://bucket" into "gs:/bucket", perhaps after the working directory.
_MANGLED_URL = re.compile(
    r"(^[a-z][a-z0-9+]+|(?<=/)(gs|gcs|s3a?|az|abfss?|hdfs|https?|file)):/", re.IGNORECASE
)
_RETRIED_STATUSES = "408", "429"

_had_threads_at_fork = _is_unsafe_fork = False


def _before_fork() -> None:
    """TensorStore aborts in a child if it had started threads, whether for us or for Orbax."""
    global _had_threads_at_fork
    if not _had_threads_at_fork and (module := sys.modules.get("tensorstore")):
        started = module.experimental_collect_matching_metrics("/tensorstore/thread_pool/started")
        _had_threads_at_fork = bool(started)


def _in_child() -> None:
    global _is_unsafe_fork
    _is_unsafe_fork = _had_threads_at_fork


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_child=_in_child)


def tensorstore() -> Any:
    if _is_unsafe_fork:
        raise RuntimeError(
            "This process was forked from one that has used checkpoints, and TensorStore would "
            "abort in it. Start it with multiprocessing.get_context('spawn'), or read the "
            "checkpoint before forking."
        )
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
        self.root = _local_root(self.name)  # None for a bucket
        self.context = _context()
        spec = {"driver": "file", "path": f"{self.root}/"} if self.root else self.path("")
        try:
            self.kvstore = tensorstore().KvStore.open(spec, context=self.context).result()
        except ValueError as error:
            raise ValueError(
                f"Checkpoints go in a folder, or under a gs:// or s3:// URL. {reason(error)}"
            ) from error

    def path(self, key: str) -> str:
        return f"{self.name.rstrip('/')}/{key}"

    def refresh(self, key: str = "") -> None:
        """Makes the next look at this folder see what other machines have written."""
        if self.root is not None:
            _disk.forget_cached_lookups(self.root / key)

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Keeps other writers out, as far as the storage has locks."""
        with contextlib.ExitStack() as held:
            if self.root is not None:
                try:
                    held.enter_context(_disk.locked(self.root))
                except BlockingIOError:
                    raise self.other_writer() from None
                except OSError as error:
                    raise self._unusable(error.strerror) from error
            yield

    def other_writer(self) -> FileExistsError:
        return FileExistsError(
            f"Another job is saving checkpoints in {self.name} too, so this save was given up. "
            f"Stop one of the jobs, or give each its own directory."
        )

    def keys(self, first: str = "", end: str = "") -> list[str]:
        """The files at any depth whose names sort from `first` up to `end`, if that is given."""
        # TensorStore takes Cloud Storage's refusal for an empty list. Only its count of HTTP
        # errors shows it, and since another thread may have raised that, it gets three tries.
        for _ in range(3):
            before = _http_errors()
            found = self.wait(self.kvstore.list(tensorstore().KvStore.KeyRange(first, end)))
            if found or self.root or not (statuses := _http_errors() - before):
                return [os.fsdecode(key) for key in found]
        raise self._unusable(
            f"listing it gave HTTP status {min(statuses)}. Check that the bucket exists, and that "
            f"your credentials may list its objects."
        )

    def glob(self, *patterns: str) -> list[str]:
        """The files that match any of the shell patterns."""
        if (root := self.root) is not None:
            # Unlike Path.glob, this passes over a folder that a save deletes meanwhile.
            found = (path for pattern in patterns for path in glob.glob(pattern, root_dir=root))
            return [Path(path).as_posix() for path in found if os.path.isfile(root / path)]
        return [
            key
            for key in self.keys()
            if any(PurePosixPath("/", key).match(f"/{x}") for x in patterns)
        ]

    def keys_in(self, folder: str) -> list[str]:
        """The files in `folder`, named from there. Unlike `keys`, it follows a link."""
        if self.root is not None and not os.path.isdir(f"{self.root}/{folder}"):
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

    def start_writing(self, key: str, data: bytes | None, generation: bytes | None = None) -> Any:
        return self.kvstore.write(key, data, if_equal=generation)

    def generation(self, key: str) -> bytes:
        """Changes whenever the file is written or deleted."""
        found: bytes = self.wait(self.start_reading(key)).stamp.generation
        return found

    def replace(self, key: str, data: bytes | None, generation: bytes) -> bool:
        """Writes or deletes the file if it still has that generation, and tells whether it did."""
        return bool(self.wait(self.start_writing(key, data, generation)).generation)

    def delete(self, key: str) -> None:
        """Deletes a file, or with a final slash a folder, and the folders that this empties."""
        if key.endswith("/"):
            self.wait((self.kvstore / key).delete_range(tensorstore().KvStore.KeyRange()))
        else:
            self.wait(self.kvstore.write(key, None))
        self.remove_empty_folders(key)

    def remove_empty_folders(self, key: str) -> None:
        """Removes those on the way to `key`."""
        while self.root is not None and (key := os.path.dirname(key)):
            with contextlib.suppress(OSError):
                os.rmdir(f"{self.root}/{key}")

    def wait(self, future: Any) -> Any:
        try:
            return future.result()
        except ValueError as error:
            if _SWEPT_AWAY.match(str(error)):
                raise self.other_writer() from error
            raise self._unusable(reason(error)) from error

    def _unusable(self, cause: str | None) -> OSError:
        return OSError(f"Cannot use {self.name} for checkpoints: {cause}")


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


def _local_root(name: str) -> Path | None:
    if name.startswith("file://"):
        return Path(urllib.parse.unquote(name.removeprefix("file://")))
    if "://" in name:
        return None
    root = Path(os.path.abspath(os.path.expanduser(name)))
    if match := _MANGLED_URL.search(name):
        earlier = f" What is in the local folder opens as {root.as_uri()!r}." * root.exists()
        slashes = "///" if match[1].lower() == "file" else "//"
        raise ValueError(
            f"{name!r} is a URL that pathlib or os.path has made into a local path. Pass it as a "
            f"string: '{match[1]}:{slashes}{name[match.end() :]}'.{earlier}"
        )
    return root


def _http_errors() -> collections.Counter[str]:
    """How often this process has had each status by which a server refuses a request for good."""
    metrics = tensorstore().experimental_collect_matching_metrics(
        "/tensorstore/http/response_codes"
    )
    counts = {x["code"]: x["value"] for metric in metrics for x in metric["values"]}
    return collections.Counter(
        {code: n for code, n in counts.items() if code[0] == "4" and code not in _RETRIED_STATUSES}
    )


def _context() -> Any:
    # No file has two writers, and many network file systems have no locks.
    return tensorstore().Context({"file_io_locking": {"mode": "none"}})
