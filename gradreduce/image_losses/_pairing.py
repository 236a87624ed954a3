"""Finds the images in two folders, and pairs them by name."""

import unicodedata
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from gradreduce.image_losses._inputs import warn

# These often lie beside images and are never images themselves, so they are not worth a warning.
_NOT_IMAGES = {".csv", ".db", ".html", ".ini", ".json", ".log", ".md", ".txt", ".yaml", ".yml"}
_MOST_LISTED = 10


class FilePair(NamedTuple):
    name: str  # The output's path within its folder.
    output: Path
    reference: Path


def pair_files(
    outputs: Path, references: Path, suffix: str, extensions: Collection[str]
) -> list[FilePair]:
    """Gives every image its partner, in the order of their names, or raises a ValueError."""
    made = _images_by_name(outputs, references, suffix, extensions)
    wanted = _images_by_name(references, outputs, "", extensions)
    lone_outputs = [name for name in made if name not in wanted]
    lone_references = [name for name in wanted if name not in made]
    if lone_outputs or lone_references:
        faults = [
            f"{shown(folder)} has no {partner} for {listed([files[name] for name in lone])}."
            for folder, partner, files, lone in (
                (references, "reference", made, lone_outputs),
                (outputs, "output", wanted, lone_references),
            )
            if lone
        ]
        if not suffix and (found := _common_suffix(lone_outputs, set(lone_references))):
            fix = (
                f"To ignore the end of the outputs' names, pass suffix={found!r} "
                f"(--suffix={found!r} in the shell)."
            )
        else:
            fix = "Partners have the same name but for the extension. Add, rename or remove files."
        raise ValueError(" ".join([*faults, fix]))
    return [
        FilePair(file, outputs / file, references / wanted[name]) for name, file in made.items()
    ]


def shown(name: str | Path) -> str:
    """A file's name on one line, even if it holds a line break or bytes that are not text."""
    return str(name) if str(name).isprintable() else repr(str(name))


def listed(names: Sequence[str]) -> str:
    rest = len(names) - _MOST_LISTED
    return ", ".join(map(shown, names[:_MOST_LISTED])) + (f" and {rest} more" if rest > 0 else "")


def _images_by_name(
    folder: Path, other: Path, suffix: str, extensions: Collection[str]
) -> dict[str, str]:
    """Maps the name that an image is paired by to its path within `folder`."""
    images: dict[str, str] = {}
    unknown = []
    for path in _files(folder, other.resolve()):
        file, extension = path.relative_to(folder).as_posix(), path.suffix.lower()
        if extension in extensions:
            name = _composed(file.removesuffix(path.suffix)).removesuffix(_composed(suffix))
            if images.setdefault(name, file) != file:
                raise ValueError(
                    f"{shown(folder)} holds both {shown(images[name])} and {shown(file)}, so it "
                    "is unclear which one to score. Remove or rename one."
                )
        elif extension not in _NOT_IMAGES:
            unknown.append(file)
    if not images:
        raise ValueError(
            f"{shown(folder)} holds no images{f', only {listed(unknown)}' if unknown else ''}. "
            "Give a folder of image files, such as PNG, JPEG or TIFF."
        )
    if unknown:
        warn(f"Left out of {shown(folder)}, as not of a known image type: {listed(unknown)}.")
    return images


def _files(folder: Path, other: Path) -> Iterator[Path]:
    """The files in and below `folder`, less those that are hidden or lie in the `other` folder."""
    try:
        paths = sorted(path for path in folder.iterdir() if not path.name.startswith("."))
    except OSError as error:
        raise type(error)(
            f"Cannot list {shown(folder)}: {error.strerror}. Give a readable folder of images."
        ) from None
    for path in paths:
        if not path.is_dir():
            yield path
        elif path.resolve() != other:
            yield from _files(path, other)


def _composed(name: str) -> str:
    """macOS may spell "é" as "e" and an accent, where other systems use one character."""
    return unicodedata.normalize("NFC", name)


def _common_suffix(outputs: Sequence[str], references: Collection[str]) -> str | None:
    """An ending that all of `outputs` have, and without which each is one of `references`."""
    endings = [name[start:] for name in outputs[:1] for start in range(1, len(name))]
    for ending in endings:
        if all(name.removesuffix(ending) in references for name in outputs):
            return ending
    return None
