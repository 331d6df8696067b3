"""What is known of a photograph without decoding it."""

import os
import re
from dataclasses import dataclass
from typing import Any

from PIL import Image, JpegImagePlugin
from PIL.ExifTags import Base

from fastcrop.training.photos.formats import Source, contents_of, open_photo, read_exif
from fastcrop.training.photos.metadata import Metadata, read_metadata, xmp_packets
from fastcrop.training.photos.profiles import declared_hdr, declared_profile
from fastcrop.training.photos.reading import orientation, upright_size

GAIN_MAP = "its gain map"
ANIMATED_FORMATS = ("GIF", "PNG", "WEBP")
_MP_ENTRIES = 0xB002
_WEBP_FRAME_HEADER = 16


@dataclass(frozen=True)
class Header:
    format: str | None
    mode: str
    size: tuple[int, int]  # upright
    orientation: int
    has_alpha: bool
    deep: bool  # a TIFF with more than 8 bits a sample
    lossless: bool
    frames: int  # above 1 for an animation
    file_bytes: int | None
    jpeg_options: dict[str, Any]  # what Pillow needs to compress as this JPEG was
    profile: bytes | None
    metadata: Metadata
    extras: list[str]  # what it holds besides one ordinary picture or animation, in words


def read_header(source: Source) -> Header:
    with open_photo(source) as stored:
        format = "JPEG" if stored.format == "MPO" else stored.format
        metadata, jpeg_options = read_metadata(source, stored), {}
        if isinstance(stored, JpegImagePlugin.JpegImageFile):
            jpeg_options = {
                "qtables": stored.quantization,
                "subsampling": JpegImagePlugin.get_sampling(stored),
            }
        return Header(
            format=format,
            mode=stored.mode,
            size=upright_size(source, stored),
            orientation=orientation(stored),
            has_alpha=stored.has_transparency_data,
            deep=format == "TIFF" and stored is not source and _bits(stored) > 8,
            lossless=not (
                format in ("JPEG", "HEIF", "AVIF") or (format == "WEBP" and _is_lossy_webp(source))
            ),
            frames=frame_count(source, stored),
            file_bytes=_file_bytes(source),
            jpeg_options=jpeg_options,
            profile=declared_profile(stored),
            metadata=metadata,
            extras=_extras(source, stored) + ["its damaged XMP"] * metadata.damaged_xmp,
        )


def frame_count(source: Source, stored: Image.Image) -> int:
    """Of a caller's own image, only the current frame is used."""
    return getattr(stored, "n_frames", 1) if stored.format in ANIMATED_FORMATS and stored is not source else 1


def _is_lossy_webp(source: Source) -> bool:
    """Pillow does not say which kind it read."""
    contents, at = b"" if isinstance(source, Image.Image) else contents_of(source), 12
    while (kind := contents[at : at + 4]) not in (b"", b"VP8 "):
        length = int.from_bytes(contents[at + 4 : at + 8], "little")
        at += 8 + (_WEBP_FRAME_HEADER if kind == b"ANMF" else length + length % 2)  # a frame holds chunks
    return kind == b"VP8 "


def _bits(tiff: Image.Image) -> int:
    bits = read_exif(tiff).get(Base.BitsPerSample, 1)
    return max(bits) if isinstance(bits, tuple) else bits


def _file_bytes(source: Source) -> int | None:
    if isinstance(source, Image.Image):
        return None
    return len(source) if isinstance(source, bytes) else os.path.getsize(source)


def _extras(source: Source, stored: Image.Image) -> list[str]:
    if isinstance(source, Image.Image):
        return []
    info, others, gain_map, sequence = stored.info, 0, False, False
    if stored.format in ("JPEG", "MPO") and "mp" in info:
        entries = getattr(stored, "mpinfo", {}).get(_MP_ENTRIES, [])[1:]
        contents = contents_of(source)
        gain_map = any(sign in contents for sign in (b"hdrgm:", b"HDRGainMap", b"ts:21496:-1"))
        others = sum("Thumbnail" not in entry["Attribute"]["MPType"] for entry in entries) - gain_map
    elif stored.format in ("HEIF", "AVIF"):
        start = contents_of(source, 256)
        brands = start[: int.from_bytes(start[:4])]
        gain_map = b"tmap" in brands or any("gainmap" in kind for kind in info.get("aux", ()))
        sequence = bool(re.search(b"avis|msf1", brands))
        others = info.get("pages", getattr(stored, "n_frames", 1)) - 1
    elif stored.format == "TIFF":
        others = _more_pages(stored)
    video = any(
        re.search(rb"(MotionPhoto|MicroVideo)(=.|>)1", packet) for packet in xmp_packets(source, stored)
    )
    found = {
        GAIN_MAP: gain_map,
        "its HDR range": declared_hdr(stored),
        "its depth map": info.get("depth_images"),
        "its animation": sequence,
        "its video": video,
        f"{others} more picture{'s' * (others > 1)}": others > 0 and not sequence,
    }
    return [words for words, present in found.items() if present]


def _more_pages(tiff: Any) -> int:
    try:
        return tiff.n_frames - 1
    except Exception:  # a page that Pillow cannot read is still a page
        return 1
