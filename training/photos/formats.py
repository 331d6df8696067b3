"""Which files are opened as photographs. The contents decide the format, never the name."""

import os
import re
import stat
import struct
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from io import BytesIO
from typing import IO, TypeVar

from PIL import Image, ImageFile, JpegImagePlugin
from PIL.BmpImagePlugin import BmpImageFile
from PIL.ExifTags import Base
from PIL.GifImagePlugin import GifImageFile
from PIL.PngImagePlugin import PngImageFile, PngStream
from PIL.TiffImagePlugin import TiffImageFile
from PIL.WebPImagePlugin import WebPImageFile

from fastcrop.training.photos import libvips

File = str | os.PathLike[str] | bytes  # a path, or a file's contents
Source = File | Image.Image
_Stored = TypeVar("_Stored", bound=Image.Image)

MAX_PIXELS = 1_000_000_000
SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".apng", ".webp"),
    *(".tif", ".tiff", ".bmp", ".gif", ".avif", ".heic", ".heif", ".hif"),
)
RAW_SUFFIXES = (
    *(".3fr", ".arw", ".cr2", ".cr3", ".crw", ".dng", ".erf", ".iiq", ".kdc", ".mef", ".mos", ".nef"),
    *(".nrw", ".orf", ".pef", ".raf", ".raw", ".rw2", ".rwl", ".sr2", ".srf", ".srw", ".x3f"),
)
RAW_ADVICE = "it is a camera's RAW file: develop it first"

_RAW_STARTS = re.compile(rb"II\*\0....CR|IIR[OS]|MMOR|IIU\0|FUJIFILM|FOVb|....ftypcrx ", re.DOTALL)
_SENSOR_DATA = (32803, 34892)  # TIFF's photometric interpretations: a filter array, and linear raw
_HEIF_HEADER_BYTES = 2**20
_callers_images = threading.Lock()  # decoding one changes it, and it may be listed twice
_pillows_limit = threading.Lock()


@contextmanager
def open_photo(source: Source) -> Iterator[Image.Image]:
    """The stored image, not yet decoded. Any failure inside the block becomes a ValueError that names it."""
    if not isinstance(source, str | os.PathLike | bytes | Image.Image):
        raise TypeError(f"a photograph must be a path, bytes or a PIL image, got {type(source).__name__}")
    try:
        if isinstance(source, Image.Image):
            with _callers_images:
                _within_limit(source).load()
            yield source
        else:
            with open_file(source) as file:
                yield _within_limit(_identify(file, source))
    except Exception as error:  # decoders raise nearly anything on a damaged file
        reason = getattr(error, "strerror", None) or " ".join(str(error).split()) or type(error).__name__
        raise ValueError(f"{name_of(source)}: cannot be read as a photograph ({reason})") from error


def open_file(source: File) -> IO[bytes]:
    if isinstance(source, bytes):
        return BytesIO(source)
    if not stat.S_ISREG(os.stat(source).st_mode):  # a pipe cannot be read twice, and may never end
        raise OSError("it is not a file")
    return open(source, "rb")


def contents_of(source: File, limit: int = -1) -> bytes:
    with open_file(source) as file:
        return file.read(limit)


def name_of(source: Source) -> str:
    """A file's contents go by the name that standard input has on a command line."""
    if isinstance(source, Image.Image):
        return "a PIL image"
    return "-" if isinstance(source, bytes) else os.fspath(source)


def read_exif(stored: Image.Image) -> Image.Exif:
    try:
        return Image.Image.getexif(stored)  # a PNG's own method decodes the whole picture
    except (SyntaxError, ValueError, TypeError, struct.error):  # viewers show a picture with damaged EXIF
        return Image.Exif()


def _identify(file: IO[bytes], source: File) -> Image.Image:
    """`Image.open` would apply Pillow's pixel limit, and try formats that start other programs."""
    start = file.read(64)
    file.seek(0)
    if _RAW_STARTS.match(start):
        raise ValueError(RAW_ADVICE)
    if start.startswith(b"\xff\xd8\xff"):
        return _open_at_any_size(JpegImagePlugin.jpeg_factory, file)
    if start.startswith(b"\x89PNG"):
        return _open_png(file)
    if start.startswith((b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")):
        return _open_tiff(file, name_of(source))
    if start[4:8] == b"ftyp" and re.search(b"avi[fs]", start):
        return _open_avif(file, source)
    if re.match(b"ftyp(hei[cxms]|hev[cx]|mif1|msf1)", start[4:]):
        return _open_heic(file)
    for pattern, reader in (b"RIFF....WEBP", WebPImageFile), (b"GIF8", GifImageFile), (b"BM", BmpImageFile):
        if re.match(pattern, start, re.DOTALL):
            return reader(file)
    raise ValueError("it is not JPEG, PNG, WebP, TIFF, BMP, GIF, AVIF or HEIC" if start else "it is empty")


def _open_at_any_size(reader: Callable[[IO[bytes]], _Stored], file: IO[bytes]) -> _Stored:
    """Pillow 13 checks its limit, which is the whole process's, even to read a header."""
    with suppress(Image.DecompressionBombError, Image.DecompressionBombWarning):
        return reader(file)
    file.seek(0)
    with _pillows_limit:
        limit, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, MAX_PIXELS
        try:
            return reader(file)
        finally:
            Image.MAX_IMAGE_PIXELS = limit


def _open_png(file: IO[bytes]) -> Image.Image:
    """With the metadata that follows the picture, which Pillow only reaches by decoding it."""
    stored, stream = PngImageFile(file), PngStream(file)
    file.seek(8)
    with suppress(SyntaxError, OSError, struct.error):  # the decoder will say if the picture is cut short
        while (chunk := stream.read())[0] != b"IEND":
            kind, start, length = chunk
            if kind in (b"tEXt", b"zTXt", b"iTXt", b"eXIf"):
                stream.call(kind, start, length)
            elif kind == b"cICP":
                stored.info["cicp"] = struct.unpack("BB", file.read(2))
            file.seek(start + length + 4)
    stored.info.update(stream.im_info | stored.info)
    return stored


def _open_tiff(file: IO[bytes], name: str) -> Image.Image:
    """Most RAW formats are TIFFs whose first picture is a thumbnail."""
    if name.lower().endswith(RAW_SUFFIXES):
        raise ValueError(RAW_ADVICE)
    stored = _open_at_any_size(TiffImageFile, file)
    tags = stored.tag_v2
    if Base.DNGVersion in tags or tags.get(Base.PhotometricInterpretation) in _SENSOR_DATA:
        raise ValueError(RAW_ADVICE)
    if tags.get(Base.NewSubfileType, 0) & 1:
        raise ValueError("its first picture is only a thumbnail, as in a camera's RAW file")
    return stored


class _AvifHeader(ImageFile.ImageFile):
    """Read by libvips, as the picture will be: Pillow has had AVIF only since 11.3."""

    format = "AVIF"

    def __init__(self, file: IO[bytes], header: libvips.VipsImage) -> None:
        self._header = header
        super().__init__(file)

    def _open(self) -> None:
        header = self._header
        self._size, self._mode = (header.width, header.height), "RGBA" if header.hasalpha() else "RGB"
        names = {
            "icc_profile": "icc-profile-data",
            "exif": "exif-data",
            "xmp": "xmp-data",
            "pages": "n-pages",
        }
        self.info = {name: header.get(field) for name, field in names.items() if header.get_typeof(field)}


def _open_avif(file: IO[bytes], source: File) -> Image.Image:
    boxes = file.read(_HEIF_HEADER_BYTES).partition(b"mdat")[0]
    stored = _AvifHeader(file, libvips.load("heif", source))
    if colours := re.search(b"colrnclx(....)", boxes, re.DOTALL):  # libvips does not report these
        stored.info["cicp"] = struct.unpack(">HH", colours[1])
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
