"""The photographs that a list of files and folders stands for, and what is passed over."""

import os
import warnings
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from PIL import Image

from fastcrop.training.photos.formats import RAW_ADVICE, RAW_SUFFIXES, SUFFIXES, File, Source, name_of

_NAMED_AT_MOST = 10


class Found(NamedTuple):
    source: File
    subfolder: str = ""  # where it lies below the folder that was searched


class Skipped(NamedTuple):
    source: File
    reason: str


def find_photos(sources: Source | Iterable[Source], *, recursive: bool = False) -> list[Source]:
    """Each folder gives way to its photographs, by name, with a warning if it holds anything else."""
    found: list[Source] = []
    for source in [sources] if isinstance(sources, str | os.PathLike | bytes | Image.Image) else sources:
        if not isinstance(source, str | os.PathLike) or not os.path.isdir(source):
            found.append(source)
            continue
        skipped = []
        for entry in search_folder(source, recursive=recursive):
            if isinstance(entry, Exception):
                raise entry
            if isinstance(entry, Found):
                found.append(entry.source)
            else:
                skipped.append(f"{name_of(entry.source)} ({entry.reason})")
        if skipped:
            names = ", ".join(skipped[:_NAMED_AT_MOST]) + ", ..." * (len(skipped) > _NAMED_AT_MOST)
            warnings.warn(f"fastcrop skipped {len(skipped):,} in {name_of(source)}: {names}", stacklevel=3)
    return found


def search_folder(
    folder: str | os.PathLike[str], *, recursive: bool = False, avoid: str | os.PathLike[str] | None = None
) -> list[Found | Skipped | Exception]:
    """By name, files before subfolders. An error stands for an unreadable folder, or for finding none."""
    entries = list(_walk(folder, recursive, avoid))
    if not any(isinstance(entry, Found | OSError) for entry in entries):
        remark = "" if recursive else " (subfolders are not searched)"
        return [*entries, ValueError(f"{os.fspath(folder)!r} holds no photographs{remark}")]
    return entries


def _walk(
    folder: str | os.PathLike[str], recursive: bool, avoid: str | os.PathLike[str] | None
) -> Iterator[Found | Skipped | Exception]:
    pending = [(os.fspath(folder), "")]
    while pending:
        path, below = pending.pop()
        try:
            entries = sorted(os.scandir(path), key=lambda entry: entry.name)
        except OSError as error:
            yield error
            continue
        subfolders = []
        for entry in entries:
            if _is_clutter(entry.name):
                continue
            if not os.path.isdir(entry):
                yield (
                    Found(entry.path, below)
                    if names_a_photo(entry.name)
                    else Skipped(entry.path, _why_not(entry.name))
                )
            elif avoid is not None and os.path.isdir(avoid) and os.path.samefile(entry, avoid):
                yield Skipped(entry.path, "it is the output folder")
            elif not recursive:
                yield Skipped(entry.path, "it is a folder: --recursive searches it")
            elif entry.is_symlink():  # it may lead in a circle
                yield Skipped(entry.path, "it is a link to a folder: name it to search it")
            else:
                subfolders.append((entry.path, os.path.join(below, entry.name)))
        pending += reversed(subfolders)


def names_a_photo(name: str) -> bool:
    return name.lower().endswith(SUFFIXES) and name[0] != "."


def _is_clutter(name: str) -> bool:
    """Such as .DS_Store, and the "._name.jpg", which is no picture, that macOS leaves beside each copy."""
    return name.startswith("._") or (name[0] == "." and not name.lower().endswith(SUFFIXES))


def _why_not(name: str) -> str:
    if name[0] == ".":
        return "it is hidden"
    return RAW_ADVICE if name.lower().endswith(RAW_SUFFIXES) else "it is not named as a photograph"
