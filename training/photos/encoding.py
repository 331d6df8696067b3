"""Which format and quality a crop is saved in, and what of its photograph that leaves out."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, cached_property, partial
from io import BytesIO
from numbers import Integral
from typing import Any, Self

from PIL import Image, JpegImagePlugin

from fastcrop.training.photos.colour import over_white, to_srgb
from fastcrop.training.photos.formats import name_of
from fastcrop.training.photos.header import ANIMATED_FORMATS, GAIN_MAP, Header
from fastcrop.training.photos.marks import Mark, contents_digest, place_digest
from fastcrop.training.photos.original import Cut, Original, Picture
from fastcrop.training.photos.pixels import Pixels
from fastcrop.training.photos.writers import write_with_libvips, write_with_pillow

SAVED_SUFFIXES = {
    "JPEG": ".jpg",
    "PNG": ".png",
    "WEBP": ".webp",
    "AVIF": ".avif",
    "TIFF": ".tif",
    "GIF": ".gif",
}
_ALIASES = {"JPG": "JPEG", "TIF": "TIFF"}
_MODES = {  # what each holds with its own profile; anything else becomes sRGB
    "JPEG": ("L", "RGB", "CMYK"),
    "PNG": ("L", "LA", "RGB", "RGBA", "I;16"),
    "WEBP": ("RGB", "RGBA"),
    "AVIF": ("RGB", "RGBA"),
    "TIFF": ("L", "LA", "RGB", "RGBA", "I;16", "I", "F", "CMYK", "LAB"),
    "GIF": (),
}
_MAX_SIDES = {"JPEG": 65_500, "WEBP": 16_383, "AVIF": 16_384, "GIF": 65_535}
_QUALITIES = {"JPEG": 90, "WEBP": 85, "AVIF": 60}  # unless the photograph's own is known
_LOWER_WEBP_QUALITIES = (75, 60)
_PNG_LEVEL = 3  # on a photograph, as small as zlib's default of 6 in two fifths of the time
Options = dict[str, Any]
_LOSSLESS_OPTIONS: dict[str, Options] = {
    "PNG": {"compress_level": _PNG_LEVEL},
    "TIFF": {"compression": "tiff_adobe_deflate"},
    "GIF": {"disposal": 2},  # or earlier frames would show through transparent parts
}
_DEEP_OPTIONS: dict[str, Options] = {
    "PNG": {"compression": _PNG_LEVEL, "filter": "up"},
    "TIFF": {"compression": "deflate"},
}
# The default effort of 4 takes 7 times as long as 2 does, for a file 4% smaller.
_AVIF_OPTIONS: Options = {"compression": "av1", "effort": 2, "bitdepth": 8}


@dataclass(frozen=True)
class Encoding:
    """None means like the photograph."""

    format: str | None = None
    quality: int | None = None

    @classmethod
    def parse(cls, format: str | None = None, quality: int | None = None) -> Self:
        name = None if format is None else str(format).upper().removeprefix(".")
        name = _ALIASES.get(str(name), name)
        if name is not None and name not in SAVED_SUFFIXES:
            raise ValueError(f"format must be one of {', '.join(SAVED_SUFFIXES).lower()}, got {format!r}")
        if quality is not None and not (isinstance(quality, Integral) and 1 <= quality <= 100):
            raise ValueError(f"quality must be from 1 to 100, got {quality!r}")
        if quality is not None and name is not None and name not in _QUALITIES:
            raise ValueError(f"quality is for jpeg, webp and avif, and the format is {name.lower()}")
        return cls(name, None if quality is None else int(quality))

    def format_for(self, header: Header) -> str:
        if self.format is not None:
            return self.format
        if header.frames > 1 or header.format in ("PNG", "WEBP"):
            return str(header.format)
        if header.format in ("JPEG", "HEIF", "AVIF") and not header.has_alpha:
            return "JPEG"
        if header.format == "TIFF":  # Pillow cannot write deep colour, nor libvips a TIFF's credits
            return "PNG" if header.deep and header.mode in ("RGB", "RGBA") else "TIFF"
        return "TIFF" if header.mode in ("CMYK", "LAB", "I", "F") else "PNG"


class Encoder:
    """Makes the files of one photograph's crops. `left_out` says what of it they do not hold."""

    def __init__(self, original: Original, encoding: Encoding) -> None:
        self._original, self._header, self._quality = original, original.header, encoding.quality
        self._format = encoding.format_for(self._header)
        self._animated = self._header.frames > 1 and self._format in ANIMATED_FORMATS
        self.suffix = SAVED_SUFFIXES[self._format]
        self.left_out = list(self._header.extras)
        if self._header.frames > 1 and not self._animated:
            self.left_out.append("its animation")

    def files(self, cuts: Sequence[Cut], options: Sequence[str]) -> Iterator[bytes]:
        """`options` are the digests of how each was asked for, which go into its mark."""
        most = _MAX_SIDES.get(self._format, math.inf)
        if any(max(cut.size or cut.box_size) > most for cut in cuts):
            raise self._refusal(f"a side may have {most:,} pixels")
        if self._animated:
            pictures: Iterable[Picture] = self._original.animations(cuts)
        else:
            pictures = self._original.stills(cuts, with_gain_map=self._format == "JPEG")
        for cut, picture, digest in zip(cuts, pictures, options, strict=True):
            mark = None if self._origin is None else str(Mark(*self._origin, digest))
            try:
                contents = self._encode(picture, cut, mark)
            except (ValueError, OSError) as error:
                raise self._refusal(str(error)) from error
            yield contents

    @cached_property
    def _origin(self) -> tuple[str, str] | None:
        source = self._original.source
        return None if isinstance(source, Image.Image) else (place_digest(source), contents_digest(source))

    def _refusal(self, reason: str) -> ValueError:
        name = name_of(self._original.source)
        return ValueError(f"{name}: its crop cannot be saved as {self._format} ({reason})")

    def _encode(self, picture: Picture, cut: Cut, mark: str | None) -> bytes:
        format, header, first = self._format, self._header, picture.frames[0]
        with_libvips = partial(write_with_libvips, format=format, metadata=header.metadata, mark=mark)
        deep = isinstance(first, Pixels) and not first.fits_pillow and first.mode in _MODES[format]
        if isinstance(first, Pixels) and deep and format in _DEEP_OPTIONS:
            return with_libvips(first, profile=header.profile, **_DEEP_OPTIONS[format])
        images, profile = self._storable(picture.images())
        if picture.gain_map is not None:
            self.left_out = [extra for extra in self.left_out if extra != GAIN_MAP]
            quality = self._quality or _jpeg_quality(header.jpeg_options["qtables"][0])
            return with_libvips(Pixels.of(images[0]), profile=profile, gain_map=picture.gain_map, Q=quality)
        if format == "AVIF":
            quality = self._quality or _QUALITIES[format]
            return with_libvips(Pixels.of(images[0]), profile=profile, Q=quality, **_AVIF_OPTIONS)
        if header.mode == "1" and cut.size is None and format in ("PNG", "TIFF") and images[0].mode == "L":
            images = [image.convert("1", dither=Image.Dither.NONE) for image in images]
        options = self._options() | self._timing(picture)
        write = partial(write_with_pillow, images, format, profile, header.metadata, mark, **options)
        contents = write()
        for change in self._economies(len(contents) / math.prod(images[0].size), cut):
            if len(contents) > (header.file_bytes or math.inf):
                contents = write(**change)
        return contents

    def _storable(self, images: list[Image.Image]) -> tuple[list[Image.Image], bytes | None]:
        profile = self._header.profile
        if self._format in ("JPEG", "GIF"):
            images = [self._flattened(image) if image.has_transparency_data else image for image in images]
        if len({image.mode for image in images}) > 1:  # only some of a GIF's frames may be transparent
            images = [image.convert("RGBA") for image in images]
        if images[0].mode in _MODES[self._format]:
            return images, profile
        return [to_srgb(image, profile, keep_alpha=True) for image in images], None

    def _flattened(self, image: Image.Image) -> Image.Image:
        """Over white. A GIF keeps what is wholly clear, but would show a faint shadow as solid."""
        alpha, gif = image.getchannel("A"), self._format == "GIF"
        loss = "its partial transparency" if gif else "its transparency"
        if any(alpha.histogram()[gif:255]) and loss not in self.left_out:
            self.left_out.append(loss)
        flat = over_white(image.convert(image.mode[:-1]), alpha)
        if gif:
            flat.putalpha(alpha.point(lambda level: level and 255))
        return flat

    def _options(self) -> Options:
        header, quality = self._header, self._quality
        if self._format == "JPEG":
            own = header.jpeg_options or {"subsampling": "4:4:4" if header.lossless else "4:2:0"}
            if quality is None and "qtables" in own:
                return own
            return {"qtables": _jpeg_tables(quality or _QUALITIES["JPEG"]), "subsampling": own["subsampling"]}
        if self._format == "WEBP":
            exact = quality is None and header.lossless
            if exact and header.format == "WEBP":
                return {"lossless": True}
            # A frame of few colours, as a GIF's is, is often smaller without loss.
            return {"quality": quality or _QUALITIES["WEBP"], "allow_mixed": exact and self._animated}
        return _LOSSLESS_OPTIONS[self._format]

    def _timing(self, picture: Picture) -> Options:
        if len(picture.frames) == 1:
            return {}
        once = {} if self._format == "GIF" else {"loop": 1}  # a GIF with no count plays once
        return {"duration": picture.durations} | (once if picture.loop is None else {"loop": picture.loop})

    def _economies(self, bytes_a_pixel: float, cut: Cut) -> list[Options]:
        """Slower or coarser settings, to try while a crop is larger than its whole photograph."""
        header = self._header
        enlarged = math.prod(cut.size or cut.box_size) > math.prod(header.size)
        if self._quality is not None or self._format != header.format or enlarged:
            return []
        if self._format == "JPEG" and bytes_a_pixel < 2:  # all the room that Pillow gives these settings
            return [{"optimize": True}, {"optimize": True, "progressive": True}]
        if self._format == "WEBP" and not header.lossless:
            return [{"quality": quality} for quality in _LOWER_WEBP_QUALITIES]
        return [{"compress_level": 6}] if self._format == "PNG" else []


def saved_without(name: str, left_out: Sequence[str]) -> str:
    return f"{name}: saved without {' and '.join(left_out)}"


@cache
def _jpeg_tables(quality: int) -> dict[int, list[int]]:
    Image.new("RGB", (1, 1)).save(file := BytesIO(), "JPEG", quality=quality)
    file.seek(0)
    return JpegImagePlugin.JpegImageFile(file).quantization


def _jpeg_quality(table: Sequence[int]) -> int:
    """The quality whose table for brightness is about as coarse."""
    return min(range(1, 101), key=lambda quality: abs(sum(_jpeg_tables(quality)[0]) - sum(table)))
