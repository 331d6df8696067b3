"""Which files are opened as photographs. The contents decide the format, never the name."""

import importlib
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO

from PIL import ExifTags, Image, ImageFile

Source = str | os.PathLike[str] | Image.Image

MAX_PIXELS = 1_000_000_000
SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp"),
    *(".tif", ".tiff", ".bmp", ".gif", ".avif", ".heic", ".heif", ".hif"),
)
# Pillow knows many more, and some of those start other programs.
_PLUGINS = ("Jpeg", "Png", "WebP", "Tiff", "Bmp", "Gif", "Avif")
_HEIC_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"mif1", b"msf1")


@contextmanager
def open_photo(source: Source) -> Iterator[Image.Image]:
    """The stored image, not yet decoded. Any failure inside the block becomes a ValueError that names it."""
    if not isinstance(source, str | os.PathLike | Image.Image):
        raise TypeError(f"a photograph must be a path or a PIL image, got {type(source).__name__}")
    try:
        if isinstance(source, Image.Image):
            yield _within_limit(source)
            return
        if not stat.S_ISREG(os.stat(source).st_mode):  # a pipe cannot be read twice, and may never end
            raise ValueError("it is not a file")
        with open(source, "rb") as file:
            yield identify(file)
    except Exception as error:  # decoders raise nearly anything on a damaged file
        reason = getattr(error, "strerror", None) or str(error).strip() or type(error).__name__
        raise ValueError(f"{name_of(source)}: cannot be read as a photograph ({reason})") from error


def name_of(source: Source) -> str:
    return "a PIL image" if isinstance(source, Image.Image) else os.fspath(source)


def identify(file: IO[bytes]) -> Image.Image:
    """`Image.open` under our pixel limit. Pillow's is lower, and is one setting for the whole process."""
    prefix = file.read(32)
    file.seek(0)
    if prefix[4:8] == b"ftyp" and prefix[8:12] in _HEIC_BRANDS and b"avif" not in prefix:
        return _within_limit(_open_heic(file))
    for plugin in _PLUGINS:
        importlib.import_module(f"PIL.{plugin}ImagePlugin")
        factory, accepts = Image.OPEN[plugin.upper()]
        if accepts and accepts(prefix) is True:
            return _within_limit(factory(file, ""))
    raise ValueError("it is not JPEG, PNG, WebP, TIFF, BMP, GIF, AVIF or HEIC" if prefix else "it is empty")


def decode(stored: Image.Image) -> Image.Image:
    if isinstance(stored, ImageFile.ImageFile) and stored.format == "TIFF" and stored.tile:
        # This reader applies Pillow's limit again, unless it is handed its memory.
        tags = stored.getexif()
        size = tags[ExifTags.Base.ImageWidth], tags[ExifTags.Base.ImageLength]
        stored.im = Image.new(stored.mode, size).im
    stored.load()
    return stored


def _open_heic(file: IO[bytes]) -> Image.Image:
    try:
        from pillow_heif import HeifImageFile
    except ImportError as error:
        raise ImportError("HEIC needs a decoder: pip install pillow-heif, or the heic extra") from error
    return HeifImageFile(file)


def _within_limit(image: Image.Image) -> Image.Image:
    if not 0 < image.width * image.height <= MAX_PIXELS:
        raise ValueError(f"it is {image.width}x{image.height}, and must have 1 to {MAX_PIXELS:,} pixels")
    return image
