"""What a saved crop keeps of its photograph's metadata.

Only listed items are copied. Thumbnails, maker notes and XMP can hold the uncropped picture, and the
GPS position and serial numbers say more than a picture that is about to be published should.
"""

import struct
from typing import Any

from PIL import Image
from PIL.ExifTags import IFD, Base
from PIL.PngImagePlugin import PngInfo

_CREDITS = (Base.Artist, Base.Copyright, Base.Make, Base.Model)
_EXPOSURE = (
    *(Base.DateTimeOriginal, Base.OffsetTimeOriginal, Base.ColorSpace),
    *(Base.ExposureTime, Base.FNumber, Base.ISOSpeedRatings, Base.FocalLength, Base.LensModel),
)
_PROFILE_SPACES = {"RGB": b"RGB ", "RGBA": b"RGB ", "RGBX": b"RGB ", "CMYK": b"CMYK", "LAB": b"Lab "}


def kept_metadata(stored: Image.Image, mode: str, format: str) -> dict[str, Any]:
    """Options for `Image.save`, for pixels of `mode` cut from the decoded `stored`."""
    info = stored.info
    kept: dict[str, Any] = {}
    profile = info.get("icc_profile")
    if isinstance(profile, bytes) and profile[16:20] == _PROFILE_SPACES.get(mode, b"GRAY"):
        kept["icc_profile"] = profile
    if mode == "I;16" and "transparency" in info:
        kept["transparency"] = info["transparency"]
    if "dpi" in info and all(1 < density < 2**16 for density in info["dpi"]):
        kept["dpi"] = info["dpi"]
    if format == "PNG":
        kept["pnginfo"] = _colour_chunks(info)
    if exif := _kept_exif(stored, nested=format != "TIFF"):  # libtiff writes no nested directory
        kept["exif"] = exif
    return kept


def _kept_exif(stored: Image.Image, *, nested: bool) -> bytes | None:
    kept = Image.Exif()
    try:
        exif = stored.getexif()
        kept.update({tag: exif[tag] for tag in _CREDITS if tag in exif})
        exposure = exif.get_ifd(IFD.Exif) if nested else {}
        if copied := {tag: exposure[tag] for tag in _EXPOSURE if tag in exposure}:
            kept[IFD.Exif] = copied
        return kept.tobytes() if kept else None
    except (
        SyntaxError,
        TypeError,
        ValueError,
        AttributeError,
        struct.error,
    ):  # damaged: the picture matters more
        return None


def _colour_chunks(info: dict[Any, Any]) -> PngInfo:
    """A PNG may describe its colours with these in place of a profile."""
    chunks = PngInfo()
    if "srgb" in info:
        chunks.add(b"sRGB", bytes([info["srgb"]]))
    if "gamma" in info:
        chunks.add(b"gAMA", struct.pack(">I", round(1e5 * info["gamma"])))
    if "chromaticity" in info:
        chunks.add(b"cHRM", b"".join(struct.pack(">I", round(1e5 * value)) for value in info["chromaticity"]))
    return chunks
