"""The photographs that a list of files and folders stands for."""

import os
from collections.abc import Iterable, Iterator

from PIL import Image

from fastcrop.training.photos.formats import SUFFIXES, Source


def find_photos(sources: Source | Iterable[Source]) -> list[Source]:
    """Each folder gives way to the photographs directly inside it, by name. The rest stay as they are."""
    found: list[Source] = []
    for source in [sources] if isinstance(sources, str | os.PathLike | Image.Image) else sources:
        if not isinstance(source, str | os.PathLike) or not os.path.isdir(source):
            found.append(source)
        elif inside := sorted(_photos_in(source)):
            found += inside
        else:
            raise ValueError(f"{os.fspath(source)!r} holds no photographs (subfolders are not searched)")
    return found


def names_a_photo(name: str) -> bool:
    # macOS leaves a hidden "._name.jpg", which is no picture, beside each file that it copies.
    return name.lower().endswith(SUFFIXES) and name[0] != "."


def _photos_in(folder: str | os.PathLike[str]) -> Iterator[str]:
    with os.scandir(folder) as entries:
        for entry in entries:
            if names_a_photo(entry.name) and not entry.is_dir():
                yield entry.path
