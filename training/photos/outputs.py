"""A folder for the files that are made from photographs."""

import os
import unicodedata
from collections import Counter
from collections.abc import Sequence
from io import BytesIO
from pathlib import Path

from PIL import Image

from fastcrop.training.runtime.storage import write_atomically

_STEM_BYTES = 200  # leaves room for our endings in a name of 255


class OutputFolder:
    """Names each input's files after it. Inputs are never replaced, and other files only with `overwrite`."""

    def __init__(self, folder: Path, inputs: Sequence[str], *, overwrite: bool = False) -> None:
        if folder.exists() and not folder.is_dir():
            raise NotADirectoryError(f"{folder} is a file, and the output needs a folder")
        self.folder, self.overwrite = folder, overwrite
        self._stems = _distinct_stems(inputs)
        self._inputs = {_identity(path) for path in inputs if os.path.exists(path)}

    def path(self, source: str, ending: str) -> Path:
        """The place for `source`'s file with an `ending` such as "_crop.jpg". Raises if it is taken."""
        path = self.folder / (self._stems[source] + ending)
        if path.exists() and _identity(path) in self._inputs:
            raise FileExistsError(f"{source}: {path} is one of the inputs; choose another folder")
        if os.path.lexists(path) and not self.overwrite:
            raise FileExistsError(f"{source}: {path} exists; --overwrite replaces it")
        return path

    def write(self, source: str, ending: str, contents: bytes) -> Path:
        path = self.path(source, ending)
        self.folder.mkdir(parents=True, exist_ok=True)
        write_atomically(path, contents)
        return path

    def write_picture(self, source: str, ending: str, picture: Image.Image) -> Path:
        """As a JPEG that keeps thin lines and lettering sharp."""
        picture.save(file := BytesIO(), "JPEG", quality=90, subsampling="4:4:4")
        return self.write(source, ending, file.getvalue())


def _distinct_stems(inputs: Sequence[str]) -> dict[str, str]:
    """The second "beach" becomes "beach-2", or the next number that no input has."""
    stems = {path: _shortened(Path(path).stem) for path in inputs}
    taken = {_folded(stem) for stem in stems.values()}
    numbers: Counter[str] = Counter()
    for path, stem in stems.items():
        key = _folded(stem)
        numbers[key] += 1
        if numbers[key] > 1:
            while f"{key}-{numbers[key]}" in taken:
                numbers[key] += 1
            stems[path] = f"{stem}-{numbers[key]}"
    return stems


def _shortened(stem: str) -> str:
    while len(os.fsencode(stem)) > _STEM_BYTES:
        stem = stem[:-1]
    return stem


def _folded(name: str) -> str:
    """Many file systems ignore letter case, and how an accent is encoded."""
    return unicodedata.normalize("NFC", name).casefold()


def _identity(path: str | Path) -> tuple[int, int]:
    status = os.stat(path)
    return status.st_dev, status.st_ino
