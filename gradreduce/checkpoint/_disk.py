"""What a folder on a disk needs and a bucket does not: a lock, fresh lookups, and sweeping."""

import contextlib
import glob
import os
import sys
from collections.abc import Iterator
from pathlib import Path

_lock_descriptors: set[int] = set()


def _close_inherited_locks() -> None:
    """A data loader forked during a background save would keep the lock after its parent died."""
    while _lock_descriptors:
        os.close(_lock_descriptors.pop())


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_close_inherited_locks)


@contextlib.contextmanager
def locked(root: Path) -> Iterator[None]:
    """Raises BlockingIOError if another process holds the lock, which ends with its holder.

    It locks the folder itself, so a kill leaves no file behind. On a network file system such a
    lock may be unknown to other machines, or not exist at all.
    """
    with contextlib.ExitStack() as held:
        if sys.platform != "win32":
            import fcntl

            root.mkdir(parents=True, exist_ok=True)
            descriptor = os.open(root, os.O_RDONLY)
            held.callback(os.close, descriptor)
            _lock_descriptors.add(descriptor)
            held.callback(_lock_descriptors.discard, descriptor)
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                # Closing would not be enough if C code had forked a process meanwhile.
                held.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)
            except BlockingIOError:
                raise
            except OSError:
                pass
        yield


def forget_cached_lookups(path: Path) -> None:
    """An NFS client remembers that a name is missing, until it opens the folder that holds it."""
    for folder in (*reversed(path.parents), path):
        with contextlib.suppress(OSError):
            os.close(os.open(folder, os.O_RDONLY))


def sweep(folder: Path, files: tuple[str, ...], subfolders: str) -> None:
    """Removes what a kill leaves in `folder` and TensorStore does not list.

    That is its temporary files for `files` and in `subfolders`, a pattern, and empty folders on
    the way to those. `folder` itself goes only if this has emptied it.
    """
    patterns = *(f"{name}*.__lock" for name in files), f"{subfolders}/*.__lock"
    removed = [folder / x for pattern in patterns for x in glob.glob(pattern, root_dir=folder)]
    for path in removed:
        path.unlink(missing_ok=True)
    parents = {folder / os.path.dirname(name) for name in (*files, subfolders)} - {folder}
    for path in (*(folder / x for x in glob.glob(subfolders, root_dir=folder)), *parents):
        with contextlib.suppress(OSError):
            path.rmdir()
            removed.append(path)
    if removed:
        with contextlib.suppress(OSError):
            folder.rmdir()
