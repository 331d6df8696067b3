"""However a file declares its colours, the model sees them right and the crop looks like the source."""

import struct
from io import BytesIO

import numpy as np
import pytest
from PIL import Image, ImageCms
from PIL.ExifTags import IFD, Base
from PIL.PngImagePlugin import putchunk

from fastcrop.training.photos import libvips, read_photo
from tests.training.photos.crops import FORMATS, crop_of, encoded, opened, save
from tests.training.pictures import cmyk_profile, distance, scene, swapped_profile

GREEN = np.array([90, 170, 70])
# From linear sRGB, as their standards give them.
TO_ADOBE = np.array([[0.7152, 0.2848, 0], [0, 1, 0], [0, 0.0412, 0.9588]])
TO_P3 = np.array([[0.8225, 0.1775, 0], [0.0332, 0.9668, 0], [0.0171, 0.0724, 0.9105]])
TO_2020 = np.array([[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.088, 0.8956]])
LINEAR = ((GREEN / 255 + 0.055) / 1.055) ** 2.4
ADOBE = (TO_ADOBE @ LINEAR) ** (256 / 563)
P3 = 1.055 * (TO_P3 @ LINEAR) ** (1 / 2.4) - 0.055
ADOBE_CORNERS = (0.64, 0.33, 0.21, 0.71, 0.15, 0.06)


def flat(signal):
    return Image.new("RGB", (96, 64), tuple(np.rint(255 * signal).astype(int).tolist()))


def pq(linear):
    power = (linear * 203 / 1e4) ** 0.1593017578125
    return ((0.8359375 + 18.8515625 * power) / (1 + 18.6875 * power)) ** 78.84375


def hlg(linear):
    shown = linear * 0.203
    light = shown * (shown @ [0.2627, 0.678, 0.0593])[..., None] ** (1 / 1.2 - 1)
    bright = 0.17883277 * np.log((12 * light - 0.28466892).clip(1e-9)) + 0.55991073
    return np.where(light <= 1 / 12, np.sqrt(3 * light), bright)


def with_exif(image, format, nested, tags=None):
    exif = Image.Exif()
    exif.update(tags or {})
    exif[IFD.Exif] = nested
    return encoded(image, format, exif=exif.tobytes(), lossless=True)


def png(image, **chunks):
    contents, file = encoded(image, "PNG"), BytesIO()
    for name, data in chunks.items():
        putchunk(file, name.encode(), data)
    return contents[:33] + file.getvalue() + contents[33:]


def heic(signal, primaries, curve):
    pillow_heif = pytest.importorskip("pillow_heif")
    samples = np.broadcast_to(signal * 65535, (64, 96, 3)).astype("u2")
    nclx = {"color_primaries": primaries, "transfer_characteristics": curve, "matrix_coefficients": 6}
    stored = pillow_heif.from_bytes("RGB;16", (96, 64), samples.tobytes())
    stored.save(file := BytesIO(), save_nclx_profile=True, quality=-1, chroma=444, **nclx)
    return file.getvalue()


def avif(signal, primaries, curve):
    contents = (
        libvips.from_array(np.asarray(flat(signal)))
        .copy(interpretation="srgb")
        .heifsave_buffer(compression="av1", lossless=True, effort=0)
    )
    at = contents.index(b"colrnclx") + 8
    return contents[:at] + struct.pack(">HH", primaries, curve) + contents[at + 4 :]


def fixed(*numbers):
    return b"".join(round(1e5 * number).to_bytes(4) for number in numbers)


CAMERA_ADOBE = {Base.ColorSpace: 0xFFFF, IFD.Interop: {1: "R03"}}
SOURCES = {
    "camera Adobe RGB": lambda: with_exif(flat(ADOBE), "JPEG", CAMERA_ADOBE),
    "Adobe RGB in WebP": lambda: with_exif(flat(ADOBE), "WEBP", CAMERA_ADOBE),
    "EXIF colour space 2": lambda: with_exif(flat(ADOBE), "JPEG", {Base.ColorSpace: 2}),
    "TIFF primaries": lambda: with_exif(
        flat(ADOBE), "TIFF", {Base.Gamma: 2.2}, {Base.PrimaryChromaticities: ADOBE_CORNERS}
    ),
    "uncalibrated": lambda: with_exif(flat(GREEN / 255), "JPEG", {Base.ColorSpace: 0xFFFF}),
    "PNG gamma": lambda: png(flat(LINEAR), gAMA=fixed(1)),
    "PNG primaries": lambda: png(flat(ADOBE), gAMA=fixed(1 / 2.2), cHRM=fixed(0.3127, 0.329, *ADOBE_CORNERS)),
    "PNG nonsense": lambda: png(flat(GREEN / 255), gAMA=fixed(0), cHRM=bytes(32)),
    "PNG Display P3": lambda: png(flat(P3), cICP=bytes([12, 13, 0, 1])),
    "PNG PQ": lambda: png(flat(pq(TO_2020 @ LINEAR)), cICP=bytes([9, 16, 0, 1])),
    "HEIC Display P3": lambda: heic(P3, 12, 13),
    "HEIC PQ": lambda: heic(pq(TO_2020 @ LINEAR), 9, 16),
    "HEIC HLG": lambda: heic(hlg(TO_2020 @ LINEAR), 9, 18),
    "AVIF Display P3": lambda: avif(P3, 12, 13),
    "AVIF PQ": lambda: avif(pq(TO_2020 @ LINEAR), 9, 16),
    "AVIF ICC": lambda: crop_of(SOURCES["ICC"](), "avif", quality=100, box=(0, 0, 96, 64)),
    "ICC": lambda: encoded(flat(GREEN[[1, 0, 2]] / 255), "PNG", icc_profile=swapped_profile()),
}


def as_a_viewer_shows(contents):
    image = opened(contents)
    if profile := image.info.get("icc_profile"):
        return ImageCms.profileToProfile(
            image, BytesIO(profile), ImageCms.createProfile("sRGB"), outputMode="RGB"
        )
    return image.convert("RGB")


@pytest.mark.parametrize("name", SOURCES)
def test_the_declared_colours_are_read_and_saved(name):
    source = SOURCES[name]()
    assert read_photo(source).getpixel((9, 9)) == pytest.approx(GREEN, abs=4)
    assert as_a_viewer_shows(crop_of(source)).getpixel((9, 9)) == pytest.approx(GREEN, abs=4)
    for format in FORMATS:
        assert read_photo(crop_of(source, format, size=(9, 7))).getpixel((4, 4)) == pytest.approx(
            GREEN, abs=6
        )


@pytest.mark.parametrize(("curve", "encode"), [(16, pq), (18, hlg)])
def test_hdr_white_is_white_and_brighter_things_keep_their_detail(curve, encode):
    assert min(read_photo(heic(encode(np.ones(3)), 9, curve)).getpixel((9, 9))) >= 254
    steps = np.repeat([0.02, 0.18, 1, 2, 3, 4.5], 16)[None, :, None] * np.ones(3)
    source = heic(encode(steps), 9, curve)
    dark, grey, white, *highlights = np.asarray(read_photo(source))[9, 8::16, 1].tolist()
    assert (dark, grey) == pytest.approx((39, 118), abs=2)
    assert 225 < white < highlights[0] < highlights[1] < highlights[2] >= 254
    assert save(source)[1] == ["its HDR range"]


def test_a_grey_gamma_becomes_a_grey_profile():
    source = png(Image.new("L", (96, 64), 46), gAMA=fixed(1))
    assert opened(crop_of(source)).mode == "L"
    assert as_a_viewer_shows(crop_of(source)).getpixel((0, 0)) == pytest.approx((118,) * 3, abs=1)


@pytest.mark.parametrize("format", FORMATS)
def test_cmyk_looks_the_same_in_every_format(format):
    source = encoded(scene().convert("CMYK"), "JPEG", icc_profile=cmyk_profile(), quality=98)
    contents = crop_of(source, format, box=(0, 0, 96, 64))
    assert distance(read_photo(contents), as_a_viewer_shows(source)) < 4
    assert (cmyk_profile() in contents) == (format in ("jpeg", "tiff"))


def test_a_profile_that_does_not_fit_is_dropped():
    assert (
        "icc_profile"
        not in opened(crop_of(encoded(scene().convert("L"), "PNG", icc_profile=swapped_profile()))).info
    )
