"""The checkpoints in a directory: which are ours, opening one, committing one, deleting some.

A checkpoint exists once its manifest does, and that is written last. Nothing is renamed, so the
same steps are safe on a disk and in a bucket. One job writes to a directory at a time.
"""

import contextlib
import json
import re
from typing import Any

from gradreduce.checkpoint import _version_1, _version_2
from gradreduce.checkpoint._storage import Directory, Storage
from gradreduce.checkpoint._stored import Damaged, Stored

_MANIFEST = "manifest/metadata"
# Tells a checkpoint that lost its manifest from a save that never ended. In a bucket, the first
# release takes any folder without this file for an unfinished save, and deletes it.
_MARK = "commit_success.txt"
_CLAIM = "begun"


class NewerFormat(ValueError):
    """Neither skipped nor deleted, as it is probably whole."""


class Folder:
    def __init__(self, directory: Directory) -> None:
        self.storage = Storage(directory)
        self.name = self.storage.name

    def steps(self) -> list[int]:
        """The numbers of our saves that ended, in order. They may have been damaged since."""
        return self._finished(self._survey()[0])

    def open(self, step: int) -> Stored:
        where = self.storage.path(f"{step}/{_MANIFEST}")
        manifest = self._manifest(step)
        version = manifest.get("version")
        # Version 1's fields under the number 2 are not a version 2 that we know.
        known = _version_2.VERSION if manifest.keys() & {"checksum", "arrays"} else 1
        if isinstance(version, int) and version > known:
            raise NewerFormat(
                f"{where} has format version {version}, in a form that this gradreduce cannot "
                f"read. Upgrade gradreduce."
            )
        if known == 2 and manifest.get("checksum") == _version_2.checksum_of(manifest):
            return _version_2.Version2(self.storage, step, manifest)
        if known == 1 and version == 1:
            with contextlib.suppress(KeyError, TypeError, ValueError, AttributeError):
                return _version_1.Version1(self.storage, step, manifest)
        raise Damaged(f"{where} is missing, cut short or altered.")

    def begin(self, step: int, overwrite: bool) -> str:
        """Makes sure that `step` may be saved, and returns a new folder for its arrays."""
        files, links = self._survey()
        if step in links or (step in files and not self._is_ours(step, files[step])):
            raise FileExistsError(
                f"{self.storage.path(str(step))} is not a checkpoint that gradreduce saved there, "
                f"so it is left alone. Move it, or save under another number or directory."
            )
        finished = self._finished(files)
        for later in reversed([number for number in finished if number >= step]):
            with contextlib.suppress(Damaged):  # A run that fell back has to get past those.
                stored = self.open(later)
                if overwrite and later not in links:
                    continue
                stored.verify()
                raise FileExistsError(
                    f"{self.name} already holds checkpoint {later}, so {step} would not be the "
                    f"latest. Resume from it, save to another directory, or pass overwrite=True "
                    f"to delete the checkpoints from {step} on (links you must remove yourself)."
                )
        for number in files.keys() - links:
            self._clear_killed_saves(number, files[number], number in finished)
        arrays = _version_2.new_folder()
        self.storage.write(f"{step}/{arrays}{_CLAIM}", b"")
        return arrays

    def has_begun(self, step: int, arrays: str) -> bool:
        return self.storage.read(f"{step}/{arrays}{_CLAIM}") is not None

    def abandon(self, step: int, arrays: str) -> None:
        with contextlib.suppress(OSError):  # The next save clears what is left.
            self.storage.delete(f"{step}/{arrays}")

    def commit(self, step: int, manifest: dict[str, Any]) -> None:
        _version_2.Version2(self.storage, step, manifest).verify_lengths()
        self.storage.write(f"{step}/{_MANIFEST}", json.dumps(manifest).encode())
        self.storage.write(f"{step}/{_MARK}", b"")
        self.open(step)

    def prune(self, step: int, keep: int | None, overwrite: bool) -> None:
        """Deletes what checkpoint `step` replaces, and all but `keep` whole ones up to it."""
        files, links = self._survey()
        self._clear_killed_saves(step, files[step], is_finished=True)
        steps = [number for number in self._finished(files) if number not in links]
        # In this order, the latest is the old one or the new one wherever a kill falls.
        for later in [number for number in steps if number > step and overwrite]:
            self._delete(later, files[later])
        earlier = [number for number in steps if number < step]
        if keep is None or len(earlier) < keep:
            return
        for number in reversed(earlier):
            with contextlib.suppress(NewerFormat):
                if keep > 1:
                    keep -= self._looks_whole(number)
                    continue
                with contextlib.suppress(Damaged):
                    self.open(number)
                self._delete(number, files[number])

    def _survey(self) -> tuple[dict[int, list[str]], set[int]]:
        """The files in each numbered folder, and the numbers that are links or plain files."""
        files: dict[int, list[str]] = {}
        links = set()
        for key in self.storage.keys("0", ":"):
            number, _, rest = key.partition("/")
            if not re.fullmatch("0|[1-9][0-9]*", number):
                continue
            if key == number:
                links.add(int(number))
                files.setdefault(int(number), []).extend(self.storage.keys_in(number))
            elif rest:
                files.setdefault(int(number), []).append(rest)
        return files, links

    def _finished(self, files: dict[int, list[str]]) -> list[int]:
        signs = {_MANIFEST, _MARK, _version_1.ORBAX_RECORD}
        return sorted(n for n, keys in files.items() if signs & {*keys} and self._is_ours(n, keys))

    def _is_ours(self, step: int, keys: list[str]) -> bool:
        """Goes by what is inside, and by enough signs that damage to one file hides nothing."""
        if any(_version_2.FILES.match(key) for key in keys):
            return True
        if manifest := self._manifest(step):
            return len(manifest.keys() & {"version", "leaves", "replicas"}) > 1
        return _version_1.has_our_items(self.storage.read(f"{step}/{_version_1.ORBAX_RECORD}"))

    def _manifest(self, step: int) -> dict[str, Any]:
        """Empty if there is none that can be parsed."""
        try:
            manifest = json.loads(self.storage.read(f"{step}/{_MANIFEST}") or b"")
        except (ValueError, RecursionError):
            return {}
        return manifest if isinstance(manifest, dict) else {}

    def _looks_whole(self, step: int) -> bool:
        try:
            self.open(step).verify_lengths()
        except Damaged:
            return False
        return True

    def _clear_killed_saves(self, step: int, keys: list[str], is_finished: bool) -> None:
        """Deletes the arrays that no manifest points to."""
        attempts, first_format = _named(_version_2.FILES, keys), _named(_version_1.FILES, keys)
        if not is_finished:
            unused = attempts
        elif len(attempts) + bool(first_format) > 1:
            try:
                used = self.open(step).identity
            except (Damaged, NewerFormat):
                return
            unused = [x for x in attempts if x != used] + first_format * (used in attempts)
        else:
            return
        for name in unused:
            self.storage.delete(f"{step}/{name}")

    def _delete(self, step: int, keys: list[str]) -> None:
        """Leaves any file that someone else put in the folder."""
        ours = [*_named(_version_2.FILES, keys), *_named(_version_1.FILES, keys)]
        for name in (_MARK, _MANIFEST, *ours):
            self.storage.delete(f"{step}/{name}")


def _named(pattern: re.Pattern[str], keys: list[str]) -> list[str]:
    """Orbax's record sorts last, so what a killed deletion leaves is still known as ours."""
    return sorted({match[0] for key in keys if (match := pattern.match(key))}, reverse=True)
