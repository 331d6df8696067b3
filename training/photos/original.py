"""Cutting crops from a photograph at its own resolution, depth and colours."""

import math
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

from PIL import Image, ImageOps, JpegImagePlugin

from fastcrop.training.photos import deep_colour
from fastcrop.training.photos.formats import Source, decode, name_of, open_photo
from fastcrop.training.photos.metadata import kept_metadata
from fastcrop.training.photos.reading import upright

Box = tuple[int, int, int, int]

_SUFFIXES = {"JPEG": ".jpg", "PNG": ".png", "WEBP": ".webp", "TIFF": ".tif"}
_PNG_MODES = ("1", "L", "LA", "P", "PA", "RGB", "RGBA", "I;16", "I;16B")
_QUALITY = 95
_HALVED_CHROMA = 2  # Pillow's number for 4:2:0
_SPARE_DETAIL = 2  # a resize starts from at least this many times its size, as Pillow's thumbnails do


def saved_suffix(source: Source) -> str:
    """Known from the header alone."""
    with open_photo(source) as stored:
        return _SUFFIXES[_saved_format(source, stored)]


class Original:
    """A decoded, upright photograph. `shrink` promises that every crop is made that many times smaller."""

    def __init__(self, source: Source, shrink: float = 1) -> None:
        with open_photo(source) as stored:
            self._reduction = 1 if stored is source else _reduce_decoding(stored, shrink / _SPARE_DETAIL)
            self._format = _saved_format(source, stored)
            self._low_bytes = (
                deep_colour.read_low_bytes(source) if deep_colour.is_deep(source, stored) else None
            )
            self._image = _plain(upright(decode(stored)))
            self._metadata = kept_metadata(stored, self._image.mode, self._format)
            self._options = _encoder_options(source, stored, self._format)
        self._name = name_of(source)
        self.suffix = _SUFFIXES[self._format]

    def cut(self, box: Box, size: tuple[int, int] | None) -> Image.Image:
        left, top, right, bottom = (edge / self._reduction for edge in box)
        x, y = math.floor(left), math.floor(top)
        crop = _window(self._image, (x, y, math.ceil(right), math.ceil(bottom)))
        if self._reduction > 1 and size is not None:
            crop = crop.resize(size, Image.Resampling.LANCZOS, (left - x, top - y, right - x, bottom - y))
        elif size is not None:
            # Unlike a resize, this trims the part of a pixel by which the box misses the shape.
            crop = ImageOps.fit(
                crop.convert("L") if crop.mode == "1" else crop, size, Image.Resampling.LANCZOS
            )
        crop.info = {
            name: self._metadata[name] for name in {"icc_profile", "transparency"} & {*self._metadata}
        }
        return crop

    def encode(self, box: Box, size: tuple[int, int] | None) -> bytes:
        if self._low_bytes is not None:
            high, low = _window(self._image, box), _window(self._low_bytes, box)
            return deep_colour.encode_png(high, low, size, self._metadata)
        try:
            with TemporaryFile() as file:  # writing to memory, Pillow's encoders hold the interpreter's lock
                self.cut(box, size).save(file, self._format, **self._metadata, **self._options)
                file.seek(0)
                return file.read()
        except (ValueError, OSError) as error:
            raise ValueError(f"{self._name}: its crop cannot be saved as {self._format} ({error})") from error


def _reduce_decoding(stored: Image.Image, most: float) -> int:
    """Have a JPEG decoded up to `most` times smaller, by a factor that leaves no padded edge to be turned."""
    if isinstance(stored, JpegImagePlugin.JpegImageFile):
        width, height = stored.size
        for factor in 8, 4, 2:
            if factor <= most and width % factor == height % factor == 0:
                stored.draft(None, (width // factor, height // factor))
                return width // stored.width
    return 1


def _saved_format(source: Source, stored: Image.Image) -> str:
    if deep_colour.is_deep(source, stored):
        return "PNG"
    if stored.format in ("JPEG", "MPO", "HEIF", "AVIF") and not stored.has_transparency_data:
        return "JPEG"
    if stored.format in _SUFFIXES and stored.format != "JPEG":
        return stored.format
    return "PNG" if stored.mode in _PNG_MODES else "TIFF"


def _encoder_options(source: Source, stored: Image.Image, format: str) -> dict[str, Any]:
    if format == "JPEG":
        halved = JpegImagePlugin.get_sampling(stored) == _HALVED_CHROMA
        return {"quality": _QUALITY, "subsampling": "4:2:0" if halved else "4:4:4"}
    if format == "WEBP":  # Pillow does not say which kind it read; VP8L is the lossless one's chunk
        lossless = isinstance(source, Image.Image) or b"VP8L" in Path(source).read_bytes()
        return {"lossless": True} if lossless else {"quality": _QUALITY}
    return {"compression": "tiff_adobe_deflate"} if format == "TIFF" else {}


def _plain(image: Image.Image) -> Image.Image:
    """Without a palette or a transparent colour, neither of which survives resizing."""
    if image.has_transparency_data and image.mode in ("1", "L", "P", "PA", "RGB"):
        return image.convert("LA" if image.mode in ("1", "L") else "RGBA")
    if image.mode == "I;16B":  # libtiff and the resampler want the machine's byte order
        return image.convert("I").convert("I;16")
    return image.convert("RGB") if image.mode == "P" else image


def _window(image: Image.Image, box: Box) -> Image.Image:
    """`Image.crop`, which would apply Pillow's pixel limit."""
    left, top, right, bottom = box
    window = Image.new(image.mode, (right - left, bottom - top), None)
    window.paste(image, (-left, -top))
    return window
