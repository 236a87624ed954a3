"""The checkpoints in a directory: which are ours, opening one, committing one, deleting some.

A checkpoint exists once its manifest does, and that is written last. Nothing is renamed, so the
same steps are safe on a disk and in a bucket.

Buckets and some network file systems have no lock to keep two jobs apart, so there the later save
stops the earlier one. Every save first writes a small file, its claim, and deletes the claims of
any other saves under way. A save checks its claim just before and just after it writes its
manifest, and deletes older checkpoints only if the claim was there both times.
"""

import contextlib
import json
import re
import warnings
from collections.abc import Iterator
from typing import Any

from gradreduce.checkpoint import _disk, _version_1, _version_2
from gradreduce.checkpoint._storage import Directory, Storage
from gradreduce.checkpoint._stored import Damaged, Stored

_MANIFEST = "manifest/metadata"
# Tells a checkpoint that lost its manifest from a save that never ended. In a bucket, the first
# release takes any folder without this file for an unfinished save, and deletes it.
_MARK = "commit_success.txt"
_CLAIM = "begun"
_NUMBER = re.compile("0|[1-9][0-9]*")
# The files by which Orbax's checkpoints are known, new and old, and those of Flax before Orbax.
_FOREIGN_NAMES = _version_1.ORBAX_RECORD, "_METADATA", "checkpoint_[0-9]*"
_FOREIGN_FILES = tuple("*/" * depth + name for depth in range(3) for name in _FOREIGN_NAMES)
_UP_TO_A_NUMBER = re.compile(r".*?([0-9]+)(?=/|$)")

# By directory, the highest number that this process has found or saved there.
_highest_seen: dict[str, int] = {}


class NewerFormat(ValueError):
    """Neither skipped nor deleted, as it is probably whole."""


class Folder:
    def __init__(self, directory: Directory) -> None:
        self.storage = Storage(directory)
        self.name = self.storage.name
        self._place = str(self.storage.root or self.name.rstrip("/"))
        self._at_begin: tuple[dict[int, list[str]], set[int]] = {}, set()  # a survey

    def steps(self) -> list[int]:
        """The numbers of our saves that ended, in order. They may have been damaged since."""
        steps = self._finished(self._survey()[0])
        _highest_seen[self._place] = max(steps, default=-1)
        return steps

    def overlooked(self, latest: int | None) -> str | None:
        """Describes what the directory holds that the user may expect to resume from instead."""
        found = self.storage.glob(_MANIFEST, *_FOREIGN_FILES)
        if latest is None and _MANIFEST in found:
            return f"{self.name} is one checkpoint. Pass the directory that holds it."
        ours = {_MANIFEST.partition("/")[0], *map(str, self.steps())}
        for key in sorted(found, reverse=True):
            if key.partition("/")[0] in ours or "checkpoint-tmp" in key:
                continue
            numbered = _UP_TO_A_NUMBER.match(key)
            if latest is None or (numbered and int(numbered[1]) > latest):
                name = numbered[0] if numbered else key.rpartition("/")[0]
                return (
                    f"{self.storage.path(name)} was saved by Orbax or Flax, and gradreduce does "
                    f"not resume from it. To bring that run over, restore it as before, pass the "
                    f"result to step.init(params, opt_state=opt_state), and save that in a new "
                    f"directory."
                )
        return None

    def open(self, step: int) -> Stored:
        where = self.storage.path(f"{step}/{_MANIFEST}")
        manifest = self._manifest(step)
        version = manifest.get("version")
        # Version 1's fields under the number 2 are not a version 2 that we know.
        known = _version_2.VERSION if manifest.keys() & {"checksum", "arrays"} else 1
        if isinstance(version, int) and version > known and not _has_altered_digit(manifest):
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
        self._refuse_older(step, overwrite, files, links)
        self._warn_of_other_job(self._finished(files))
        _highest_seen[self._place] = max([step, *self._finished(files)])
        arrays = _version_2.new_folder()
        self.storage.write(f"{step}/{arrays}{_CLAIM}", b"")
        try:
            self._at_begin = self._survey()
            self._refuse_older(step, overwrite, *self._stop_other_saves(f"{step}/{arrays}"))
        except Exception:
            self.abandon(step, arrays)
            raise
        return arrays

    def has_begun(self, step: int, arrays: str) -> bool:
        self.storage.refresh(f"{step}/{arrays}")
        return self.storage.read(f"{step}/{arrays}{_CLAIM}") is not None

    def abandon(self, step: int, arrays: str) -> None:
        with contextlib.suppress(OSError):  # The next save clears what is left.
            self.storage.delete(f"{step}/{arrays}")

    def commit(self, step: int, manifest: dict[str, Any]) -> None:
        key, arrays = f"{step}/{_MANIFEST}", manifest["arrays"]
        generation = self.storage.generation(key)
        with self._while_claimed(step, arrays):
            _version_2.Version2(self.storage, step, manifest).verify_lengths()
        if not self.storage.replace(key, json.dumps(manifest).encode(), generation):
            self.abandon(step, arrays)
            raise self.storage.other_writer()
        with self._while_claimed(step, arrays):
            self.open(step)
        self.storage.write(f"{step}/{_MARK}", b"")

    @contextlib.contextmanager
    def _while_claimed(self, step: int, arrays: str) -> Iterator[None]:
        """Ends by checking the claim. If that is gone, any damage was the other job's doing."""
        try:
            yield
        finally:
            if not self.has_begun(step, arrays):
                raise self.storage.other_writer() from None

    def prune(self, step: int, keep: int | None, overwrite: bool) -> None:
        """Deletes what checkpoint `step` replaces, and all but `keep` whole ones up to it."""
        # Whatever has appeared since this save began is another job's, and newer.
        files, links = self._at_begin
        steps = [number for number in self._finished(files) if number not in links]
        for number in steps:
            for name in self._unused(number, files[number], is_finished=True):
                self.storage.delete(f"{number}/{name}")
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

    def _refuse_older(
        self, step: int, overwrite: bool, files: dict[int, list[str]], links: set[int]
    ) -> None:
        for later in reversed([number for number in self._finished(files) if number >= step]):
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

    def _warn_of_other_job(self, steps: list[int]) -> None:
        if steps and steps[-1] > _highest_seen.get(self._place, steps[-1]):
            warnings.warn(
                f"Another job has saved checkpoint {steps[-1]} in {self.name} since this one last "
                f"looked. Their checkpoints will replace each other. Stop one of the jobs, or "
                f"give each its own directory.",
                RuntimeWarning,
                stacklevel=2,
            )

    def _stop_other_saves(self, own: str) -> tuple[dict[int, list[str]], set[int]]:
        """Stops and deletes the saves that had not ended when `own` began. Returns a new survey."""

        def unused(files: dict[int, list[str]], links: set[int]) -> set[tuple[int, str]]:
            finished = self._finished(files)
            return {
                (number, name)
                for number in files.keys() - links
                for name in self._unused(number, files[number], number in finished)
                if f"{number}/{name}" != own
            }

        survey = self._at_begin
        if others := unused(*survey):
            for number, name in others:
                if _version_2.FILES.match(name):
                    self.storage.delete(f"{number}/{name}{_CLAIM}")
            # A save that is past its claim's check could still replace a whole checkpoint's
            # manifest. It does so only if that is unchanged, so a trailing space stops it.
            for key in {f"{number}/{_MANIFEST}" for number, _ in others}:
                generation = self.storage.generation(key)
                if manifest := self.storage.read(key):
                    self.storage.replace(key, manifest + b" ", generation)
            survey = self._survey()
            for number, name in others & unused(*survey):
                self.storage.delete(f"{number}/{name}")
        for folder in self.storage.root.iterdir() if self.storage.root else ():
            if _NUMBER.fullmatch(folder.name) and not folder.is_symlink():
                _disk.sweep(folder, (_MANIFEST, _MARK), "arrays/gradreduce-*")
        return survey

    def _survey(self) -> tuple[dict[int, list[str]], set[int]]:
        """The files in each numbered folder, and the numbers that are links or plain files."""
        files: dict[int, list[str]] = {}
        links = set()
        self.storage.refresh()
        for key in self.storage.keys("0", ":"):
            number, _, rest = key.partition("/")
            if not _NUMBER.fullmatch(number):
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

    def _unused(self, step: int, keys: list[str], is_finished: bool) -> list[str]:
        """The arrays among `keys` that no manifest points to."""
        attempts, first_format = _named(_version_2.FILES, keys), _named(_version_1.FILES, keys)
        if not is_finished:
            return attempts
        if len(attempts) + bool(first_format) > 1:
            with contextlib.suppress(Damaged, NewerFormat):
                used = self.open(step).identity
                return [x for x in attempts if x != used] + first_format * (used in attempts)
        return []

    def _delete(self, step: int, keys: list[str]) -> None:
        """Leaves any file that someone else put in the folder, and a newer save of that number."""
        manifest = f"{step}/{_MANIFEST}"
        generation = self.storage.generation(manifest)
        attempts = _named(_version_2.FILES, keys)
        if {*_named(_version_2.FILES, self.storage.keys_in(str(step)))} - {*attempts}:
            return
        # A save that has yet to check its claim then blames this job, and not damage.
        for name in (*(attempt + _CLAIM for attempt in attempts), _MARK):
            self.storage.delete(f"{step}/{name}")
        if self.storage.replace(manifest, None, generation):
            self.storage.remove_empty_folders(manifest)
            for name in (*attempts, *_named(_version_1.FILES, keys)):
                self.storage.delete(f"{step}/{name}")


def _has_altered_digit(manifest: dict[str, Any]) -> bool:
    """Whether the version is damaged, since all the rest is that of a format that we know."""
    if manifest.keys() == {"version", "replicas", "leaves"}:  # Version 1 has no checksum.
        return manifest["version"] in (3, 5, 9)  # one flipped bit away
    as_known = manifest | {"version": _version_2.VERSION}
    return manifest["version"] < 10 and manifest.get("checksum") == _version_2.checksum_of(as_known)


def _named(pattern: re.Pattern[str], keys: list[str]) -> list[str]:
    """Orbax's record sorts last, so what a killed deletion leaves is still known as ours."""
    return sorted({match[0] for key in keys if (match := pattern.match(key))}, reverse=True)
