"""Credits and captions survive exactly, from every place to every format. Nothing private does."""

import struct
import zlib
from xml.etree import ElementTree

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import ExifTags, Image, IptcImagePlugin
from PIL.ExifTags import IFD, Base
from PIL.PngImagePlugin import PngInfo

from fastcrop.training.photos import iptc, libvips, xmp
from fastcrop.training.photos.header import read_header
from tests.training.photos.crops import FORMATS, crop_of, encoded, opened, save
from tests.training.pictures import scene

CREDIT = "© José Müller & <Søren> 山田"
PACKET = """<x:xmpmeta xmlns:x="adobe:ns:meta/"><rdf:RDF xmlns:rdf="http://www.w3.org/1999/02/22-rdf-syntax-ns#">
<rdf:Description xmlns:d="http://purl.org/dc/elements/1.1/" xmlns:e="http://ns.adobe.com/exif/1.0/"
 xmlns:p="http://ns.adobe.com/photoshop/1.0/" xmlns:xmp="http://ns.adobe.com/xap/1.0/"
 xmlns:g="http://ns.adobe.com/xap/1.0/g/img/" xmlns:tiff="http://ns.adobe.com/tiff/1.0/"
 e:GPSLatitude="SECRET" p:City="SECRET" p:Credit="Agency">
<d:rights><rdf:Alt><rdf:li xml:lang="x-default"
 e:GPSAltitude="SECRET">© José Müller &amp; &lt;Søren> 山田</rdf:li>
</rdf:Alt></d:rights><xmp:Thumbnails><rdf:Alt><rdf:li g:image="SECRET"/></rdf:Alt></xmp:Thumbnails>
</rdf:Description></rdf:RDF></x:xmpmeta>""".encode()


def exif_with(tags, nested=None):
    exif = Image.Exif()
    exif.update(tags)
    exif[IFD.GPSInfo] = {ExifTags.GPS.GPSMapDatum: "SECRET"}
    exif[IFD.Exif] = {Base.MakerNote: b"SECRET", Base.BodySerialNumber: "SECRET"} | (nested or {})
    return exif.tobytes() + b"\xff\xd8SECRET\xff\xd9"


def jpeg_with(marker, *payloads):
    segments = b"".join(struct.pack(">HH", marker, len(data) + 2) + data for data in payloads)
    return encoded(scene(), "JPEG", extra=segments)


def png_with(key, text, *, after_the_picture=False):
    if after_the_picture:
        plain, chunk = encoded(scene(), "PNG"), b"iTXt" + key.encode() + bytes(5) + text.encode()
        return (
            plain[:-12] + (len(chunk) - 4).to_bytes(4) + chunk + zlib.crc32(chunk).to_bytes(4) + plain[-12:]
        )
    chunks = PngInfo()
    chunks.add_text(key, text, zip=True)
    chunks.add_text("Location", "SECRET")
    return encoded(scene(), "PNG", pnginfo=chunks)


def heic_with(**metadata):
    pytest.importorskip("pillow_heif").register_heif_opener()
    return encoded(scene(), "HEIF", **metadata)


def tiff_with_iptc():
    """Declared as 32-bit numbers, as Photoshop does."""
    block = IIM + bytes(-len(IIM) % 4)
    as_bytes, as_numbers = (
        struct.pack("<HHI", Base.IPTCNAA, kind, len(block) // size) for kind, size in ((7, 1), (4, 4))
    )
    start, found, end = encoded(scene(), "TIFF", tiffinfo={Base.IPTCNAA: block}).partition(as_bytes)
    assert found
    return start + as_numbers + end


def with_utf8_tag(tag, exif):
    """EXIF 3's type for text."""
    as_ascii, as_utf8 = (struct.pack(">HH", tag, kind) for kind in (2, 129))
    assert exif.count(as_ascii) == 1
    return encoded(scene(), "JPEG", exif=exif.replace(as_ascii, as_utf8))


def in_hex(kind, block):
    return png_with(f"Raw profile type {kind}", f"\n{kind}\n{len(block):8}\n{block.hex()}\n")


def dataset(record, number, value):
    return struct.pack(">BBBH", 0x1C, record, number, len(value)) + value


EXIF = exif_with({Base.Copyright: CREDIT.encode()})
IIM = (
    dataset(1, 90, b"\x1b%G")
    + dataset(2, 90, b"SECRET")
    + dataset(2, 116, CREDIT.encode())
    + dataset(2, 202, b"SECRET")
)
RESOURCES = b"8BIM\x04\x0c\3abc\0\0\0\7SECRET!\0" + b"8BIM\x04\x04\0\0" + len(IIM).to_bytes(4) + IIM
MORE_XMP = b"http://ns.adobe.com/xmp/extension/\0" + bytes(32) + len(PACKET).to_bytes(4)
HOLDERS = {
    "JPEG EXIF": lambda: encoded(scene(), "JPEG", exif=EXIF),
    "JPEG XMP": lambda: jpeg_with(0xFFE1, b"http://ns.adobe.com/xap/1.0/\0" + PACKET),
    "JPEG extended XMP": lambda: jpeg_with(
        0xFFE1, MORE_XMP + (99).to_bytes(4) + PACKET[99:], MORE_XMP + bytes(4) + PACKET[:99]
    ),
    "JPEG IPTC": lambda: jpeg_with(0xFFED, b"Photoshop 3.0\0" + RESOURCES),
    "IPTC contact": lambda: in_hex("iptc", dataset(2, 118, CREDIT.encode())),
    "Photoshop URL": lambda: in_hex(
        "8bim", b"8BIM\4\x0b\0\0" + len(CREDIT.encode()).to_bytes(4) + CREDIT.encode()
    ),
    "UTF-8 tag": lambda: with_utf8_tag(Base.Copyright, EXIF),
    "EXIF photographer": lambda: encoded(scene(), "JPEG", exif=exif_with({}, {0xA437: CREDIT.encode()})),
    "XMP with a control character": lambda: encoded(scene(), "WEBP", xmp=PACKET.replace(b"Agency", b"A\vB")),
    "JPEG comment": lambda: jpeg_with(0xFFFE, CREDIT.encode()),
    "Windows tag": lambda: encoded(
        scene(), "JPEG", exif=exif_with({Base.XPAuthor: CREDIT.encode("utf-16le")})
    ),
    "user comment": lambda: encoded(
        scene(), "JPEG", exif=exif_with({}, {Base.UserComment: b"UNICODE\0" + CREDIT.encode("utf-16be")})
    ),
    "PNG EXIF": lambda: encoded(scene(), "PNG", exif=EXIF),
    "PNG text": lambda: png_with("Author", CREDIT),
    "PNG late text": lambda: png_with("Copyright", CREDIT, after_the_picture=True),
    "PNG XMP": lambda: png_with("XML:com.adobe.xmp", PACKET.decode()),
    "PNG hex EXIF": lambda: in_hex("exif", EXIF),
    "PNG hex IPTC": lambda: in_hex("iptc", RESOURCES),
    "WebP EXIF": lambda: encoded(scene(), "WEBP", exif=EXIF),
    "WebP XMP": lambda: encoded(scene(), "WEBP", xmp=PACKET),
    "TIFF tag": lambda: encoded(scene(), "TIFF", tiffinfo={Base.Copyright: CREDIT.encode()}),
    "TIFF XMP": lambda: encoded(scene(), "TIFF", tiffinfo={Base.XMLPacket: PACKET}),
    "TIFF IPTC": tiff_with_iptc,
    "TIFF Photoshop": lambda: encoded(scene(), "TIFF", tiffinfo={Base.ImageResources: RESOURCES}),
    "GIF comment": lambda: encoded(scene(), "GIF", comment=CREDIT.encode()),
    "HEIC EXIF": lambda: heic_with(exif=EXIF),
    "HEIC XMP": lambda: heic_with(xmp=PACKET),
}


def holds(contents, text):
    """In any of the encodings that metadata uses, found without our own readers."""
    start, end = contents.find(b"<x:xmpmeta"), contents.find(b"</x:xmpmeta>") + 12
    in_xmp = text in ElementTree.fromstring(contents[start:end]).itertext()
    return in_xmp or any(text.encode(encoding) in contents for encoding in ("utf-8", "utf-16le", "utf-16be"))


@pytest.mark.parametrize("holder", HOLDERS)
def test_a_credit_reaches_every_format_and_nothing_private_does(holder):
    source = HOLDERS[holder]()
    for format in FORMATS:
        contents = crop_of(source, format, size=(17, 13))
        assert holds(contents, CREDIT), format
        assert b"SECRET" not in contents, format
        assert holds(crop_of(contents, "png", box=(0, 0, 9, 9)), CREDIT), f"read again from {format}"


@pytest.mark.parametrize("artist", ["José Müller".encode(), "José Müller".encode("latin-1"), b"A\0B"])
@pytest.mark.parametrize("format", ["jpeg", "png", "webp", "avif", "tiff"])
def test_exif_text_keeps_its_tag_and_its_bytes(format, artist):
    taken = {Base.DateTimeOriginal: "2020:01:02 03:04:05", Base.LensModel: "ƒ/2".encode(), Base.FNumber: 2.5}
    source = encoded(scene(), "JPEG", dpi=(300, 300), exif=exif_with({Base.Artist: artist}, taken))
    contents = crop_of(source, format)
    exif = Image.Exif()
    if format == "avif":
        exif.load(libvips.load("heif", contents).get("exif-data"))
    else:
        exif = opened(contents).getexif()
    if format != "tiff" or b"\0" not in artist:
        assert exif[Base.Artist].encode("latin-1") == artist
    assert IFD.GPSInfo not in exif
    if format != "tiff":
        assert exif.get_ifd(IFD.Exif)[Base.DateTimeOriginal] == "2020:01:02 03:04:05"
        assert exif.get_ifd(IFD.Exif)[Base.LensModel].encode("latin-1") == "ƒ/2".encode()
        assert exif.get_ifd(IFD.Exif)[Base.FNumber] == 2.5
    if format in ("jpeg", "png", "tiff"):
        assert opened(contents).info["dpi"] == pytest.approx((300, 300), abs=0.01)


def test_each_kind_stays_where_it_was_held():
    assert IptcImagePlugin.getiptcinfo(opened(crop_of(HOLDERS["JPEG IPTC"]()))) == {
        (1, 90): b"\x1b%G",
        (2, 116): CREDIT.encode(),
    }
    assert opened(crop_of(HOLDERS["JPEG comment"]())).info["comment"] == CREDIT.encode()
    assert opened(crop_of(HOLDERS["PNG text"]())).text["Author"] == CREDIT
    assert b"<photoshop:Credit>Agency<" in crop_of(HOLDERS["JPEG XMP"]())


@pytest.mark.parametrize("format", ["png", "tiff"])
def test_sixteen_bit_colour_keeps_its_credits(format):
    image = libvips.from_array(np.asarray(scene()).astype(np.uint16) * 257).copy(interpretation="rgb16")
    image.set_type(libvips.vips().GValue.blob_type, "xmp-data", PACKET)
    contents = crop_of(image.tiffsave_buffer(), format)
    assert holds(contents, CREDIT)
    assert b"SECRET" not in contents
    assert holds(crop_of(contents, "jpeg", box=(0, 0, 9, 9)), CREDIT)


def test_credits_that_disagree_all_survive_a_format_with_one_place_for_them():
    packet = b"http://ns.adobe.com/xap/1.0/\0" + PACKET
    extra = b"\xff\xe1" + (len(packet) + 2).to_bytes(2) + packet
    tags = {Base.Copyright: "Another owner", Base.Artist: "Ann"}
    contents = crop_of(encoded(scene(), "JPEG", extra=extra, exif=exif_with(tags)), "gif")
    assert all(holds(contents, text) for text in (CREDIT, "Another owner", "Ann"))
    assert contents.count(b"Ann") == 1


def test_dates_move_to_xmp_where_they_have_no_other_place():
    iim = dataset(2, 55, b"20260504") + dataset(2, 60, b"101112+0200")
    assert b"DateCreated>2026-05-04T10:11:12+02:00<" in crop_of(in_hex("iptc", iim), "webp")
    taken = {Base.DateTimeOriginal: "2020:01:02 03:04:05", Base.OffsetTimeOriginal: "-05:00"}
    source = encoded(scene(), "JPEG", exif=exif_with({}, taken))
    assert b"DateTimeOriginal>2020-01-02T03:04:05-05:00<" in crop_of(source, "tiff")


def test_xmp_that_cannot_be_read_is_named():
    assert save(encoded(scene(), "WEBP", xmp=PACKET.replace(b"&amp;", b"&")))[1] == ["its damaged XMP"]


def test_a_caption_that_jpeg_cannot_hold_is_not_dropped_silently():
    with pytest.raises(ValueError, match="longer than JPEG's 64 kB"):
        crop_of(png_with("Description", "words " * 20_000), "jpeg")


def test_entities_are_not_expanded_and_deep_nesting_is_cut_off():
    assert (
        xmp.read_properties(b'<!DOCTYPE x [<!ENTITY e "boom">]>' + PACKET.replace(b"Agency", b"&e;")) is None
    )
    deep = PACKET.replace(b"<rdf:Alt>", b"<rdf:Alt>" * 5000, 1).replace(
        b"</rdf:Alt>", b"</rdf:Alt>" * 5000, 1
    )
    assert b"Agency" in xmp.write_packet(xmp.read_properties(deep).values())


@pytest.mark.filterwarnings("ignore")
@settings(max_examples=150, deadline=None, derandomize=True)
@given(st.sampled_from([EXIF, PACKET, RESOURCES]), st.integers(0, 2**16), st.binary(min_size=1, max_size=3))
def test_damaged_metadata_never_costs_the_picture(block, at, noise):
    at %= len(block)
    damaged = block[:at] + noise + block[at + len(noise) :]
    start = {EXIF: b"", PACKET: b"http://ns.adobe.com/xap/1.0/\0", RESOURCES: b"Photoshop 3.0\0"}[block]
    source = jpeg_with(0xFFED if block is RESOURCES else 0xFFE1, start + damaged)
    assert opened(crop_of(source, box=(0, 0, 9, 7))).size == (9, 7)


def test_a_long_dataset_is_stepped_over():
    preview = struct.pack(">BBBHI", 0x1C, 2, 202, 0x8004, 40_000) + bytes(40_000)
    assert iptc.read_datasets(preview + dataset(2, 80, b"Ann")) == [(2, 80, b"Ann")]


def test_a_callers_image_keeps_its_credits():
    with opened(HOLDERS["JPEG EXIF"]()) as image:
        assert read_header(image).metadata.tags == {Base.Copyright: CREDIT.encode()}
