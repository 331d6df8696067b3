"""Decoding a photograph the way that a viewer shows it."""

import numpy as np
from PIL import Image, ImageChops
from PIL.ExifTags import Base

from fastcrop.training.photos import libvips
from fastcrop.training.photos.colour import to_srgb
from fastcrop.training.photos.formats import File, Source, contents_of, open_photo, read_exif
from fastcrop.training.photos.hdr import tone_map
from fastcrop.training.photos.pixels import Pixels
from fastcrop.training.photos.profiles import declared_hdr, declared_profile

_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_LOADERS = {"JPEG": "jpeg", "MPO": "jpeg", "PNG": "png", "TIFF": "tiff", "AVIF": "heif"}
_PLAIN_TIFF_MODES = ("L", "LA", "RGB", "RGBA", "CMYK", "I;16", "I;16B")
_PLAIN_TIFF_COMPRESSIONS = ("raw", "packbits", "tiff_lzw", "tiff_deflate", "tiff_adobe_deflate")
_END_MARKER = b"\xff\xd9"
_JPEG_BLOCK = 16


def read_photo(path: Source, *, allow_missing_end: bool = False) -> Image.Image:
    """The upright photograph in 8-bit sRGB, over white where it is transparent.

    `allow_missing_end` accepts a JPEG that has its picture but not its end marker.
    """
    with open_photo(path) as stored:
        profile = declared_profile(stored)
        if stored.format in ("TIFF", "AVIF") or declared_hdr(stored):
            return to_srgb(decode(path, stored).image(), profile)
        try:
            stored.load()  # straight into Pillow's memory, which saves a copy
        except OSError:
            if not allow_missing_end or stored.format != "JPEG" or isinstance(path, Image.Image):
                raise
            stored = _with_end_marker(contents_of(path))
        return to_srgb(upright(stored), profile)


def decode(source: Source, stored: Image.Image, reduction: int = 1) -> Pixels:
    """Upright, at its own depth and in its own colours. A JPEG file can be reduced 2, 4 or 8 times."""
    if isinstance(source, Image.Image):
        pixels = Pixels.of(upright(stored))
    elif stored.format == "HEIF" and stored.mode != "RGBa":  # Pillow undoes premultiplied alpha
        pixels = _decode_heic(source)
    elif stored.format in _LOADERS and (stored.format != "TIFF" or _is_plain_tiff(stored)):
        pixels = _decode_with_libvips(source, stored, reduction).upright(orientation(stored))
    else:
        stored.load()
        pixels = Pixels.of(upright(stored))
    return tone_map(pixels, hdr) if (hdr := declared_hdr(stored)) else pixels


def orientation(stored: Image.Image) -> int:
    """EXIF's number for how it is stored. AVIF is turned by its decoder, whatever its EXIF says."""
    number = read_exif(stored).get(Base.Orientation)
    return int(number) if number in _TURNS and stored.format != "AVIF" else 1


def upright_size(source: Source, stored: Image.Image) -> tuple[int, int]:
    width, height = stored.size
    if stored.format == "TIFF" and stored is not source:  # some versions of Pillow have turned its size
        tags = read_exif(stored)
        width, height = tags[Base.ImageWidth], tags[Base.ImageLength]
    return (height, width) if orientation(stored) > 4 else (width, height)


def upright(decoded: Image.Image) -> Image.Image:
    """Unlike `ImageOps.exif_transpose`, this does not write the EXIF again, which odd tags make fail."""
    turn = _TURNS.get(orientation(decoded))
    return decoded if turn is None else decoded.transpose(turn)


def _is_plain_tiff(stored: Image.Image) -> bool:
    """Pillow reads more of the rare kinds."""
    return (
        stored.mode in _PLAIN_TIFF_MODES
        and stored.info["compression"] in _PLAIN_TIFF_COMPRESSIONS
        and np.all(np.equal(read_exif(stored).get(Base.SampleFormat, 1), 1)).item()  # unsigned integers
    )


def _decode_with_libvips(source: File, stored: Image.Image, reduction: int) -> Pixels:
    loader = _LOADERS[str(stored.format)]
    image = libvips.load(loader, source, **{"shrink": reduction} if loader == "jpeg" else {"unlimited": True})
    mode = "CMYK" if stored.mode == "CMYK" else "L" if image.bands < 3 else "RGB"
    if image.bands > len(mode) and stored.has_transparency_data:  # a TIFF's further bands need not be alpha
        mode += "A"
    return Pixels(libvips.to_array(image)[..., : len(mode)], mode)


def _decode_heic(source: File) -> Pixels:
    from pillow_heif import open_heif

    decoded = open_heif(contents_of(source), convert_hdr_to_8bit=False)
    samples = np.atleast_3d(np.array(decoded))  # a copy, as a view would not keep the decoder's memory alive
    return Pixels(samples, ("L", "LA", "RGB", "RGBA")[samples.shape[2] - 1])


def _with_end_marker(contents: bytes) -> Image.Image:
    """The decoder invents whatever is missing, so see whether filler before the marker shows."""

    def ended(filler: bytes) -> Image.Image:
        with open_photo(contents + filler + _END_MARKER) as stored:
            stored.load()
            return stored

    plain = ended(b"")
    invented = ImageChops.difference(plain, ended(b"Z" * 256)).getbbox()
    if invented and invented[1] < plain.height - _JPEG_BLOCK:
        raise ValueError("the end of its picture is missing")
    return plain
