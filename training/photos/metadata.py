"""What a saved crop keeps of its photograph's metadata: credits, captions and the exposure.

Only listed items are copied. Thumbnails, maker notes and much of XMP can hold the uncropped picture, and
positions and serial numbers say more than a picture that is about to be published should.
"""

import re
import struct
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Literal

from PIL import Image
from PIL.ExifTags import IFD, Base
from PIL.PngImagePlugin import iTXt
from PIL.TiffImagePlugin import ImageFileDirectory_v2, TiffImageFile
from PIL.TiffTags import ASCII, RATIONAL, SHORT, UNDEFINED

from fastcrop.training.photos import iptc, xmp
from fastcrop.training.photos.formats import Source, contents_of, read_exif

Place = Literal["tags", "exposure", "iptc", "texts", "comments"]

JPEG_XMP, JPEG_IPTC = b"http://ns.adobe.com/xap/1.0/\0", b"Photoshop 3.0\0"
_JPEG_MORE_XMP, _MORE_XMP_HEADER = b"http://ns.adobe.com/xmp/extension/\0", 40
PNG_XMP = "XML:com.adobe.xmp"
_COMMENT = "exif:UserComment"

# Each item's name in XMP, where it goes when the crop's format has no place like the one it came from.
_WINDOWS_TAGS = {
    Base.XPTitle: "dc:title",
    Base.XPAuthor: "dc:creator",
    Base.XPSubject: "photoshop:Headline",
    Base.XPKeywords: "dc:subject",
    Base.XPComment: _COMMENT,
}
_TAGS = {
    Base.Artist: "dc:creator",
    Base.Copyright: "dc:rights",
    Base.ImageDescription: "dc:description",
    Base.DocumentName: "dc:title",
    Base.Make: "tiff:Make",
    Base.Model: "tiff:Model",
} | _WINDOWS_TAGS
_TEXTS = {
    "author": "dc:creator",
    "artist": "dc:creator",
    "copyright": "dc:rights",
    "title": "dc:title",
    "description": "dc:description",
    "caption": "dc:description",
    "credit": "photoshop:Credit",
    "source": "photoshop:Source",
    "disclaimer": "xmpRights:UsageTerms",
    "warning": "photoshop:Instructions",
    "comment": _COMMENT,
}
_NESTED_CREDITS = {0xA436: "dc:title", 0xA437: "dc:creator"}  # EXIF 3's ImageTitle and Photographer
_EXPOSURE: dict[int, int] = {  # with each one's type
    **dict.fromkeys(_NESTED_CREDITS, ASCII),
    **dict.fromkeys((Base.DateTimeOriginal, Base.OffsetTimeOriginal, Base.LensModel), ASCII),
    **dict.fromkeys((Base.ExposureTime, Base.FNumber, Base.FocalLength), RATIONAL),
    Base.ISOSpeedRatings: SHORT,
    Base.UserComment: UNDEFINED,
}
_UTF8 = 129  # EXIF 3's type of text
_UNICODE = b"UNICODE\0"  # a user comment's first eight bytes name its encoding
_EXIF_START = b"Exif\0\0II*\0\x08\0\0\0"
_DAMAGE = (AttributeError, LookupError, OSError, SyntaxError, TypeError, ValueError, struct.error)


@dataclass
class Metadata:
    """Text stays as the bytes that were read, since EXIF and IPTC seldom say how it is encoded."""

    tags: dict[int, bytes] = field(default_factory=dict)  # EXIF's main directory
    exposure: dict[int, Any] = field(default_factory=dict)  # its nested one
    datasets: iptc.Datasets = field(default_factory=list)  # IPTC
    texts: dict[str, str] = field(default_factory=dict)  # a PNG's
    comments: list[bytes] = field(default_factory=list)  # a JPEG's or a GIF's
    properties: xmp.Properties = field(default_factory=dict)
    dpi: tuple[float, float] | None = None
    damaged_xmp: bool = False

    def exif_block(self, more: Mapping[int, Any] = {}) -> bytes:
        """`Image.Exif` would guess some tags' types from their values, and take text in bytes for numbers."""
        main, nested = ImageFileDirectory_v2(), ImageFileDirectory_v2(group=IFD.Exif)
        main.update(self.tags)
        for tag, value in (self.exposure | dict(more)).items():
            nested.tagtype[tag] = _EXPOSURE.get(tag, SHORT)
            nested[tag] = value
        if not nested:
            return _EXIF_START + main.tobytes(8) if main else b""
        main[IFD.Exif] = 0
        main[IFD.Exif] = nested_at = 8 + len(main.tobytes(8))
        return _EXIF_START + main.tobytes(8) + nested.tobytes(nested_at)

    def xmp_packet(self, places: Collection[Place], mark: str | None) -> bytes:
        """For a file that also has these `places`. What was held in any other is added.

        Where two places disagree, XMP's own text stands, and the other becomes a line of the user comment.
        """
        moved: defaultdict[tuple[Place | None, str], list[str]] = defaultdict(list)
        for place, name, text in self._as_text():
            if place not in places and text.strip():
                moved[place, name].append(text)
        properties, remarks = dict(self.properties), []
        for (_, name), texts in moved.items():
            standing = xmp.texts_of(properties.setdefault(name, xmp.text_property(name, texts)))
            remarks += [text for text in texts if xmp.as_xml_text(text) not in "; ".join(standing)]
        if remarks:
            earlier = xmp.texts_of(properties[_COMMENT]) if _COMMENT in properties else []
            properties[_COMMENT] = xmp.text_property(_COMMENT, list(dict.fromkeys(earlier + remarks)))
        for place, name, date in self._dates():
            if date and place not in places:
                properties.setdefault(name, xmp.text_property(name, [date]))
        if mark is not None:
            properties["fastcrop:Source"] = xmp.text_property("fastcrop:Source", [mark])
        return xmp.write_packet(properties.values()) if properties else b""

    def _dates(self) -> Iterator[tuple[Place, str, str | None]]:
        yield "iptc", "photoshop:DateCreated", iptc.date_created(self.datasets)
        taken, zone = (self.exposure.get(tag) for tag in (Base.DateTimeOriginal, Base.OffsetTimeOriginal))
        if parts := re.match(r"(\d{4}):(\d\d):(\d\d) (\d\d:\d\d:\d\d)", _text(taken)):
            offset = re.match(r"[+-]\d\d:\d\d", _text(zone))
            date = parts.expand(r"\1-\2-\3T\4") + (offset[0] if offset else "")
            yield "exposure", "exif:DateTimeOriginal", date

    def _as_text(self) -> Iterator[tuple[Place | None, str, str]]:
        for record, number, value in self.datasets:
            if record == 2 and number in iptc.XMP_NAMES:
                yield "iptc", iptc.XMP_NAMES[number], _text(value)
        for tag, value in self.tags.items():
            text = value.decode("utf-16le", "replace") if tag in _WINDOWS_TAGS else _text(value)
            yield "tags", _TAGS[Base(tag)], text.strip("\0").replace("\0", "; ")
        if isinstance(comment := self.exposure.get(Base.UserComment), bytes):
            text = (
                comment[8:].decode("utf-16le", "replace") if comment[:8] == _UNICODE else _text(comment[8:])
            )
            yield "exposure", _COMMENT, text.strip("\0\ufeff")
        for tag, name in _NESTED_CREDITS.items():  # libvips, like many readers, does not know these yet
            yield None, name, _text(self.exposure.get(tag))
        yield from (("texts", _TEXTS[key.lower()], text) for key, text in self.texts.items())
        yield from (("comments", _COMMENT, _text(comment)) for comment in self.comments)


def read_metadata(source: Source, stored: Image.Image) -> Metadata:
    """Each part is read by itself, so that damage to one does not lose the others."""
    info, exif, kept = stored.info, _exif_with_utf8(stored), Metadata()
    for tag in _TAGS:
        with suppress(*_DAMAGE):
            if isinstance(value := exif[tag], str | bytes | tuple):
                kept.tags[tag] = _bytes(value)
    with suppress(*_DAMAGE):
        nested = exif.get_ifd(IFD.Exif)
        exposure = {tag: nested[tag] for tag in _EXPOSURE if tag in nested}
        exposure |= {tag: _bytes(value) for tag, value in exposure.items() if isinstance(value, str)}
        if (comment := _bytes(exposure.get(Base.UserComment, b""))).startswith(_UNICODE):
            exposure[Base.UserComment] = _UNICODE + _little_endian(comment[8:], exif.endian)
        Metadata(exposure=exposure).exif_block()  # values of the wrong type cannot be written
        kept.exposure = exposure
    with suppress(*_DAMAGE):
        if all(1 < density < 2**16 for density in info["dpi"]):
            kept.dpi = float(info["dpi"][0]), float(info["dpi"][1])
    for packet in xmp_packets(source, stored):
        properties = xmp.read_properties(packet)
        kept.damaged_xmp |= properties is None
        kept.properties = (properties or {}) | kept.properties
    for block in _iptc_blocks(stored):
        kept.datasets = kept.datasets or iptc.read_datasets(block)
        for name, value in iptc.read_rights(block).items():
            kept.properties.setdefault(name, xmp.text_property(name, [_text(value)]))
    kept.texts = {
        str(key): text for key, text in info.items() if isinstance(text, str) and str(key).lower() in _TEXTS
    }
    kept.comments = _segments(stored, "COM", b"")
    if not kept.comments and isinstance(info.get("comment"), bytes):
        kept.comments = [info["comment"]]
    return kept


def xmp_packets(source: Source, stored: Image.Image) -> list[bytes]:
    info = stored.info
    parts = sorted(_segments(stored, "APP1", _JPEG_MORE_XMP))  # each starts with a digest and its offset
    packets: list[Any] = [
        *_segments(stored, "APP1", JPEG_XMP),
        b"".join(part[_MORE_XMP_HEADER:] for part in parts),
    ]
    packets += [
        info.get("xmp"),
        info.get(PNG_XMP),
        _tiff_tag(stored, Base.XMLPacket),
        _hex_text(stored, "xmp"),
    ]
    if stored.format == "GIF" and not isinstance(source, Image.Image):
        packets.append(contents_of(source).partition(b"XMP DataXMP")[2])
    return list(dict.fromkeys(_bytes(packet) for packet in packets if packet))


def _exif_with_utf8(stored: Image.Image) -> Image.Exif:
    """Pillow passes over tags of EXIF 3's type for UTF-8, but hands over any bytes that claim to be ASCII."""
    if isinstance(block := stored.info.get("exif"), bytes):
        layout, retyped = "<HH" if block.removeprefix(b"Exif\0\0")[:2] == b"II" else ">HH", block
        for tag in *_TAGS, *_EXPOSURE:
            retyped = retyped.replace(struct.pack(layout, tag, _UTF8), struct.pack(layout, tag, ASCII))
        if retyped != block:
            with suppress(*_DAMAGE):
                (exif := Image.Exif()).load(retyped)
                return exif
    return read_exif(stored)


def _iptc_blocks(stored: Image.Image) -> Iterator[bytes]:
    yield b"".join(_segments(stored, "APP13", JPEG_IPTC))
    yield from (_tiff_tag(stored, tag) for tag in (Base.IPTCNAA, Base.ImageResources))
    yield from (_hex_text(stored, kind) for kind in ("iptc", "8bim"))


def _segments(stored: Image.Image, marker: str, start: bytes) -> list[bytes]:
    found = getattr(stored, "applist", ())
    return [data[len(start) :] for name, data in found if name == marker and data.startswith(start)]


def _tiff_tag(stored: Image.Image, tag: int) -> bytes:
    """Its bytes as stored: IPTC is often declared as 32-bit numbers."""
    if not isinstance(stored, TiffImageFile) or tag not in stored.tag_v2:
        return b""
    stored.tag_v2.tagtype[tag] = UNDEFINED
    value = stored.tag_v2.get(tag)
    block = value[0] if isinstance(value, tuple) and value else value
    return _bytes(block) if isinstance(block, str | bytes) else b""


def _hex_text(stored: Image.Image, kind: str) -> bytes:
    """ImageMagick and ExifTool keep metadata in a PNG as a name, a length and hexadecimal digits."""
    digits = re.fullmatch(
        r"\s*\S.*\n *\d+\n([\da-fA-F\s]*)", str(stored.info.get(f"Raw profile type {kind}"))
    )
    with suppress(ValueError):
        return bytes.fromhex(digits[1]) if digits else b""
    return b""


def _bytes(value: str | bytes | tuple[int, ...]) -> bytes:
    """Undoes Pillow's reading of any text as Latin-1."""
    if not isinstance(value, str):
        return bytes(value)
    with suppress(UnicodeError):
        return value.encode("utf-8" if isinstance(value, iTXt) else "latin-1")
    return value.encode()


def _text(value: object) -> str:
    if not isinstance(value, bytes):
        return ""
    with suppress(UnicodeError):
        return value.decode().strip("\0")
    return value.decode("cp1252", "replace").strip("\0")


def _little_endian(utf16: bytes, declared: str | None) -> bytes:
    """As our EXIF is. Many writers ignore their file's byte order, so zero bytes count for more."""
    lean = utf16[::2].count(0) - utf16[1::2].count(0)
    big = lean > 0 or (lean == 0 and declared == ">")
    return utf16.decode("utf-16be", "replace").encode("utf-16le") if big else utf16
