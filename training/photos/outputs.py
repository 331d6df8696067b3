"""Where the files that are made from photographs go."""

import os
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from pathlib import Path

from PIL import Image

from fastcrop.training.photos.finding import Found
from fastcrop.training.photos.formats import File, name_of
from fastcrop.training.photos.marks import Mark, contents_digest, place_digest, read_mark
from fastcrop.training.photos.metadata import Metadata
from fastcrop.training.photos.reading import read_photo
from fastcrop.training.photos.writers import write_with_pillow
from fastcrop.training.runtime.storage import write_atomically

_STEM_BYTES = 200  # leaves room for our endings in a name of 255
_OUR_NAME = re.compile(r"(.*)_(?:crop\d+(?:_[\d.ex+-]+)?|preview|score)\.[a-z]+", re.DOTALL)


class OutputFolder:
    """Names each input's files after it.

    Inputs, and files made from another photograph, are never replaced; other files only with `overwrite`.
    """

    def __init__(self, folder: Path, inputs: Sequence[Found], *, overwrite: bool = False) -> None:
        if folder.exists() and not folder.is_dir():
            raise NotADirectoryError(f"{folder} is a file, and the output needs a folder")
        self.overwrite = overwrite
        by_subfolder = defaultdict(list)
        for source, subfolder in inputs:
            by_subfolder[subfolder].append(source)
        self._starts = {
            source: os.path.join(folder, subfolder, stem)
            for subfolder, sources in by_subfolder.items()
            for source, stem in _choose_stems(folder / subfolder, sources).items()
        }
        paths = (source for source, _ in inputs if not isinstance(source, bytes))
        self._inputs = {_identity(path) for path in paths if os.path.exists(path)}

    def path(self, source: File, ending: str) -> Path:
        """The place for `source`'s file with an `ending` such as "_crop1.jpg"."""
        return Path(self._starts[source] + ending)

    def holds(self, source: File, ending: str, options: str, contents: Callable[[], str]) -> bool:
        """Whether that file is there and, as far as its mark tells, was made from these `contents` so."""
        path = self.path(source, ending)
        if not path.is_file() or _identity(path) in self._inputs:
            return False
        if mark := read_mark(path):
            return (mark.options, mark.contents) == (options, contents())
        with suppress(ValueError):  # an optimiser may have stripped the mark, or the file may be a stub
            read_photo(path)
            return True
        return False

    def check(self, source: File, ending: str, complaint: str = "exists") -> None:
        """Raises if that file may not be written."""
        path, name = self.path(source, ending), name_of(source)
        if not os.path.lexists(path):
            return
        if path.exists() and _identity(path) in self._inputs:
            raise FileExistsError(f"{name}: {path} is one of the inputs; choose another folder")
        if (mark := read_mark(path)) and not _made_from(mark, source):
            raise FileExistsError(f"{name}: {path} was made from another photograph; choose another folder")
        if not self.overwrite:
            raise FileExistsError(f"{name}: {path} {complaint}; --overwrite replaces it")

    def write(self, source: File, ending: str, contents: bytes) -> Path:
        self.check(source, ending)
        path = self.path(source, ending)
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, contents)
        return path

    def write_picture(self, source: File, ending: str, picture: Image.Image, options: str) -> Path:
        """As a JPEG that keeps thin lines and lettering sharp."""
        mark = str(Mark(place_digest(source), contents_digest(source), options))
        contents = write_with_pillow(
            [picture], "JPEG", None, Metadata(), mark, quality=90, subsampling="4:4:4"
        )
        return self.write(source, ending, contents)

    def remove(self, source: File, endings: Collection[str]) -> None:
        """Only files that an earlier run made from `source`."""
        for ending in endings:
            mark = read_mark(path := self._starts[source] + ending)
            if mark and _made_from(mark, source) and _identity(path) not in self._inputs:
                os.remove(path)


def is_our_output(path: str | os.PathLike[str], folder: Path) -> bool:
    """Whether an earlier run saved it in `folder` or below."""
    ours = _OUR_NAME.fullmatch(os.path.basename(path)) and Path(path).resolve().is_relative_to(
        folder.resolve()
    )
    return bool(ours and read_mark(Path(path)))


def _made_from(mark: Mark, source: File) -> bool:
    return mark.place == place_digest(source) or mark.contents == contents_digest(source)


def _choose_stems(folder: Path, sources: Sequence[File]) -> dict[File, str]:
    """A photograph keeps the stem that it had. Otherwise the second "beach" becomes "beach-2", and so on."""
    wanted = {
        source: "stdin" if isinstance(source, bytes) else _shortened(Path(source).stem) for source in sources
    }
    names = {_folded(stem) for stem in wanted.values()}
    owners = _owners(folder, names)
    chosen = _earlier_stems(wanted, owners)
    taken = {_folded(stem) for stem in owners}
    numbers: Counter[str] = Counter()
    for source, stem in wanted.items():
        if source in chosen:
            continue
        if (key := _folded(stem)) in taken:
            numbers[key] = max(numbers[key], 2)
            while (numbered := f"{key}-{numbers[key]}") in taken or numbered in names:
                numbers[key] += 1
            stem = f"{stem}-{numbers[key]}"
        chosen[source] = stem
        taken.add(_folded(stem))
    return chosen


def _owners(folder: Path, names: Collection[str]) -> dict[str, Mark]:
    """The stems in `folder` that photographs of these names could get, and the mark on each one's files."""
    owners: dict[str, Mark] = {}
    for name in sorted(os.listdir(folder)) if folder.is_dir() else ():
        ours = _OUR_NAME.fullmatch(name)
        wanted = ours and ours[1] not in owners and any(key in names for key in _names_behind(ours[1]))
        if ours and wanted and (mark := read_mark(os.path.join(folder, name))):
            owners[ours[1]] = mark
    return owners


def _earlier_stems(wanted: dict[File, str], owners: dict[str, Mark]) -> dict[File, str]:
    """By place first, so that two copies of one photograph each keep their own."""
    chosen: dict[File, str] = {}
    free = dict(owners)
    for part, digest in ("place", place_digest), ("contents", contents_digest):
        stems: defaultdict[str, defaultdict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
        for stem, mark in free.items():
            for name in _names_behind(stem):
                stems[name][getattr(mark, part)].append(stem)
        for source, name in wanted.items():
            if source not in chosen and _folded(name) in stems:
                with suppress(OSError, StopIteration):  # an unreadable photograph is reported in its turn
                    stem = next(stem for stem in stems[_folded(name)][digest(source)] if stem in free)
                    chosen[source] = stem
                    del free[stem]
    return chosen


def _names_behind(stem: str) -> set[str]:
    return {_folded(stem), _folded(re.sub(r"-\d+$", "", stem))}


def _shortened(stem: str) -> str:
    while len(os.fsencode(stem)) > _STEM_BYTES:
        stem = stem[:-1]
    return stem


def _folded(name: str) -> str:
    """Many file systems ignore letter case, and how an accent is encoded."""
    return unicodedata.normalize("NFC", name).casefold()


def _identity(path: str | os.PathLike[str]) -> tuple[int, int]:
    status = os.stat(path)
    return status.st_dev, status.st_ino
