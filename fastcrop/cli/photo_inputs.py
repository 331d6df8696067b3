"""How the commands over photographs are told which ones."""

import os
import sys
import warnings
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import NamedTuple, Self

from PIL import Image

from fastcrop.training.photos.finding import Found, Skipped, search_folder
from fastcrop.training.photos.formats import File, name_of
from fastcrop.training.photos.outputs import is_our_output

STANDARD_STREAM = "-"
_MAX_INPUT_BYTES = 2**30


def add_photo_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("photos", nargs="+", metavar="PHOTO", help="files, folders of them, or - for standard input")
    add("-r", "--recursive", action="store_true", help="search subfolders too, and mirror them in the output")
    add("--device", help="cpu, cuda or cuda:N (default: the GPU if there is one)")


class PhotoInputs(NamedTuple):
    photos: list[Found]
    others: list[Skipped | Exception]  # what was met in folders, and will not be read

    @classmethod
    def gather(cls, args: Namespace, out: Path | None) -> Self:
        """What an earlier run saved in `out` is not taken for new photographs."""
        warnings.simplefilter("ignore", Image.DecompressionBombWarning)  # we have a limit of our own
        photos: dict[File, Found] = {}
        others: list[Skipped | Exception] = []
        for name in dict.fromkeys(args.photos):
            if name == STANDARD_STREAM:
                contents = _read_standard_input()
                photos[contents] = Found(contents)
            elif not os.path.isdir(name):
                photos.setdefault(_spelling(name), Found(name))
            else:
                for entry in search_folder(name, recursive=args.recursive, avoid=out):
                    if not isinstance(entry, Found):
                        others.append(entry)
                    elif out is not None and is_our_output(name_of(entry.source), out):
                        others.append(Skipped(entry.source, "an earlier run made it"))
                    else:
                        photos.setdefault(_spelling(name_of(entry.source)), entry)
        return cls(list(photos.values()), others)

    @property
    def sources(self) -> list[File]:
        return [photo.source for photo in self.photos]


def _spelling(name: str) -> str:
    """One for "a.jpg" and "./a.jpg". Links stay apart, as each has a name to give its crops."""
    return str(Path(name).absolute())


def _read_standard_input() -> bytes:
    if sys.stdin.isatty():
        raise ValueError("standard input is a terminal: pipe a photograph into it")
    blocks = []  # one read of the limit would reserve that much
    while block := sys.stdin.buffer.read(2**20):
        blocks.append(block)
        if len(blocks) * 2**20 > _MAX_INPUT_BYTES:
            raise ValueError("standard input may hold 1 GiB: name a larger photograph as a file")
    return b"".join(blocks)
