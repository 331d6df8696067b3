"""Files from pictures. Pillow can put each credit where it was held; libvips writes what Pillow cannot."""

import struct
from collections.abc import Sequence
from io import BytesIO
from tempfile import TemporaryFile
from typing import Any

from PIL import Image
from PIL.ExifTags import Base
from PIL.PngImagePlugin import PngInfo, putchunk
from PIL.TiffImagePlugin import ImageFileDirectory_v2
from PIL.TiffTags import UNDEFINED

from fastcrop.training.photos import iptc, libvips
from fastcrop.training.photos.gain_maps import GainMap
from fastcrop.training.photos.metadata import JPEG_IPTC, JPEG_XMP, PNG_XMP, Metadata, Place
from fastcrop.training.photos.pixels import Pixels

_PLACES: dict[str, tuple[Place, ...]] = {
    "JPEG": ("tags", "exposure", "iptc", "comments"),
    "PNG": ("tags", "exposure", "texts"),
    "WEBP": ("tags", "exposure"),
    "AVIF": ("tags", "exposure"),
    "TIFF": ("tags", "iptc"),  # libtiff writes no nested directory
    "GIF": ("comments",),
}
_SAVERS = {
    "JPEG": "jpegsave_buffer",
    "PNG": "pngsave_buffer",
    "TIFF": "tiffsave_buffer",
    "AVIF": "heifsave_buffer",
}
_APP1, _APP13, _COM = 0xFFE1, 0xFFED, 0xFFFE
_SEGMENT_BYTES = 2**16 - 3
_GIF_XMP, _GIF_XMP_END = b"!\xff\x0bXMP DataXMP", bytes([1, *range(255, -1, -1), 0])
_PNG_HEADER_END = 33
_MM_PER_INCH = 25.4


def write_with_pillow(
    images: Sequence[Image.Image],
    format: str,
    profile: bytes | None,
    metadata: Metadata,
    mark: str | None,
    **options: Any,
) -> bytes:
    packet = metadata.xmp_packet(_PLACES[format], mark)
    options |= {"icc_profile": profile} | ({"dpi": metadata.dpi} if metadata.dpi else {})
    if "exposure" in _PLACES[format]:
        options["exif"] = metadata.exif_block()
    if format == "JPEG":
        options["extra"] = _jpeg_segments(metadata, packet)
    elif format == "PNG":
        options["pnginfo"] = _png_texts(metadata, packet)
    elif format == "TIFF":
        options["tiffinfo"] = _tiff_tags(metadata, packet)
    elif format == "WEBP":
        options["xmp"] = packet
    elif format == "GIF":
        options["comment"] = b"\n".join(metadata.comments)
    if len(images) > 1:
        options |= {"save_all": True, "append_images": images[1:]}
    with TemporaryFile() as file:  # writing to memory, Pillow's encoders hold the interpreter's lock
        images[0].save(file, format, **options)
        file.seek(0)
        contents = file.read()
    if format == "GIF" and packet:  # Pillow writes no XMP here; a block may go anywhere before the last byte
        return contents[:-1] + _GIF_XMP + packet + _GIF_XMP_END + contents[-1:]
    return contents


def write_with_libvips(
    pixels: Pixels,
    format: str,
    profile: bytes | None,
    metadata: Metadata,
    mark: str | None,
    gain_map: GainMap | None = None,
    **options: Any,
) -> bytes:
    vips, deep = libvips.vips(), pixels.samples.itemsize > 1
    kinds = {"L": ("b-w", "grey16"), "R": ("srgb", "rgb16"), "C": ("cmyk", "cmyk")}
    across, down = (density / _MM_PER_INCH for density in metadata.dpi or (72, 72))
    image = libvips.from_array(pixels.samples)
    image = image.copy(interpretation=kinds[pixels.mode[0]][deep], xres=across, yres=down)
    image.set_type(vips.GValue.gint_type, "concurrency", 1)  # each photograph has a thread already
    image.set_type(vips.GValue.gstr_type, "resolution-unit", "in")
    _attach_exif(image, metadata.exif_block({Base.ColorSpace: 0xFFFF if profile else 1}))
    packet = metadata.xmp_packet(() if format == "TIFF" else _PLACES[format], mark)
    for name, blob in ("icc-profile-data", profile), ("xmp-data", format in ("TIFF", "AVIF") and packet):
        if blob:
            image.set_type(vips.GValue.blob_type, name, blob)
    try:
        if gain_map is not None:
            gain_map.attach_to(image, options["Q"])
        contents: bytes = getattr(image, _SAVERS[format])(**options)
    except vips.Error as error:
        raise ValueError(" ".join(str(error).split())) from error
    if format == "PNG":  # libvips would write text as Latin-1, in chunks where XMP is not looked for
        texts = BytesIO()
        for kind, data, *_ in _png_texts(metadata, packet).chunks:
            putchunk(texts, kind, data)
        return contents[:_PNG_HEADER_END] + texts.getvalue() + contents[_PNG_HEADER_END:]
    return contents if gain_map is None else _with_segments(contents, _jpeg_segments(metadata, packet))


def _attach_exif(image: libvips.VipsImage, block: bytes) -> None:
    """libvips turns text that is set tag by tag into ASCII, but leaves alone what it has parsed itself."""
    Image.new("L", (1, 1)).save(carrier := BytesIO(), "JPEG", exif=block)
    parsed = libvips.load("jpeg", carrier.getvalue())
    for name in parsed.get_fields():
        if name.startswith("exif-") and "Resolution" not in name:
            image.set_type(parsed.get_typeof(name), name, parsed.get(name))


def _jpeg_segments(metadata: Metadata, packet: bytes) -> bytes:
    segments = [(_APP1, JPEG_XMP + packet)] if packet else []
    if metadata.datasets:
        segments.append(
            (_APP13, JPEG_IPTC + iptc.as_photoshop_resource(iptc.write_datasets(metadata.datasets)))
        )
    segments += [(_COM, comment) for comment in metadata.comments]
    if any(len(data) > _SEGMENT_BYTES for _, data in segments):
        raise ValueError("its captions are longer than JPEG's 64 kB")
    return b"".join(struct.pack(">HH", marker, len(data) + 2) + data for marker, data in segments)


def _with_segments(ultra_hdr: bytes, segments: bytes) -> bytes:
    """Ultra HDR's encoder drops them. Its index of pictures holds the first one's length, which grows."""
    contents, at = bytearray(ultra_hdr), 2
    while contents[at + 4 : at + 8] != b"MPF\0":
        at += 2 + struct.unpack_from(">H", contents, at + 2)[0]
    index = Image.Exif()
    index.load(ultra_hdr[at + 8 :])
    length_at = contents.index(index[0xB002], at) + 4
    layout = f"{index.endian}I"
    struct.pack_into(
        layout, contents, length_at, struct.unpack_from(layout, contents, length_at)[0] + len(segments)
    )
    return bytes(contents[:at] + segments + contents[at:])


def _png_texts(metadata: Metadata, packet: bytes) -> PngInfo:
    chunks = PngInfo()
    for key, text in metadata.texts.items():
        chunks.add_text(key, text)
    if packet:
        chunks.add_itxt(PNG_XMP, packet.decode())
    return chunks


def _tiff_tags(metadata: Metadata, packet: bytes) -> ImageFileDirectory_v2:
    tags, block = ImageFileDirectory_v2(), iptc.write_datasets(metadata.datasets)
    tags.tagtype[Base.IPTCNAA] = UNDEFINED
    for tag, value in (metadata.tags | {Base.XMLPacket: packet, Base.IPTCNAA: block}).items():
        if value:
            tags[tag] = value
    return tags
