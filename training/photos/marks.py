"""A short mark in each saved file, by which a later run knows whose it is and how it was made."""

import hashlib
import mmap
import os
import re
import zlib
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from fastcrop.training.photos.formats import File, open_file

_PATTERN = re.compile(rb"""fastcrop:Source[>=]["']?([\da-f]{16})-([\da-f]{16})-([\da-f]{16})""")


class Mark(NamedTuple):
    """Three digests. An edited photograph keeps its place, and a moved one its contents."""

    place: str
    contents: str
    options: str

    def __str__(self) -> str:
        return "-".join(self)


def digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:16]


def place_digest(source: File) -> str:
    return contents_digest(source) if isinstance(source, bytes) else digest(os.path.realpath(source))


def contents_digest(source: File) -> str:
    """A checksum is enough to tell photographs of one name apart, and is twice as fast as a hash."""
    checksum = 0
    with open_file(source) as file:
        while block := file.read(2**18):
            checksum = zlib.crc32(block, checksum)
        return digest((file.tell(), checksum))


def read_mark(path: str | Path) -> Mark | None:
    with (
        suppress(OSError, ValueError),  # mmap refuses an empty file
        open_file(path) as file,
        mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as contents,
    ):
        at = contents.find(b"fastcrop:Source")
        if at >= 0 and (found := _PATTERN.match(contents[at : at + 80])):
            return Mark(*(part.decode() for part in found.groups()))
    return None
