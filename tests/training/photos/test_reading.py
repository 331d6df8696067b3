"""Every way of storing a picture reads as what a viewer shows."""

import struct
import sys
import zlib
from io import BytesIO

import numpy as np
import pytest
from PIL import Image, ImageCms, ImageFile
from PIL.ExifTags import Base

from fastcrop.training.photos import libvips, read_photo
from fastcrop.training.photos.original import Original
from tests.training.pictures import cmyk_profile, distance, save_oriented, scene, swapped_profile


@pytest.mark.parametrize("suffix", [".png", ".tif", ".webp"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_every_orientation_reads_upright(orientation, suffix, tmp_path):
    path = save_oriented(scene(), orientation, tmp_path / f"a{suffix}", lossless=True)
    assert distance(read_photo(path), scene()) == 0
    assert Original(path).header.size == scene().size
    assert distance(Original(path).glance(8), scene()) == 0


def test_a_callers_image_is_turned_but_not_changed(tmp_path):
    with Image.open(save_oriented(scene(320, 200), 6, tmp_path / "a.jpg")) as image:
        assert Original(image).glance(8).size == (320, 200)
        assert (image.size, image.getexif()[274]) == ((200, 320), 6)
        assert read_photo(read_photo(image)).size == (320, 200)


def test_damaged_exif_and_profiles_are_ignored(tmp_path):
    scene().save(tmp_path / "a.png", exif=b"Exif\0\0nonsense", icc_profile=b"nonsense")
    scene().convert("L").save(tmp_path / "b.png", icc_profile=swapped_profile())
    assert distance(read_photo(tmp_path / "a.png"), scene()) == 0
    assert distance(read_photo(tmp_path / "b.png"), scene().convert("L").convert("RGB")) == 0


@pytest.mark.parametrize(
    ("mode", "pixels", "options"),
    [
        ("RGBA", [9, 9, 9, 255, 7, 0, 0, 0], {}),
        ("LA", [9, 255, 7, 0], {}),
        ("L", [9, 7], {"transparency": 7}),
        ("RGB", [9, 9, 9, 7, 0, 0], {"transparency": (7, 0, 0)}),
        ("P", [9, 7], {"transparency": 7}),
        pytest.param(
            *("I;16", [9, 9, 7, 7], {"transparency": 257 * 7}),
            marks=pytest.mark.skipif(Image.__version__ < "11", reason="this Pillow cannot write the file"),
        ),
    ],
)
def test_transparency_is_white(mode, pixels, options, tmp_path):
    image = Image.frombytes(mode, (2, 1), bytes(pixels))
    if mode == "P":
        image.putpalette(bytes(np.arange(256, dtype=np.uint8).repeat(3)))
    image.save(tmp_path / "a.png", **options)
    assert np.asarray(read_photo(tmp_path / "a.png")).tolist() == [[[9] * 3, [255] * 3]]


@pytest.mark.parametrize(
    ("dtype", "white"),
    [("<u2", 65535), (">u2", 65535), ("i4", 65535), ("i4", 2**31 - 1), ("f4", 1), ("f4", 255)],
)
def test_deep_grey_is_scaled(dtype, white, tmp_path):
    Image.fromarray((np.array([[0, 0.4, 1]]) * white).astype(dtype)).save(tmp_path / "a.tif")
    assert np.asarray(read_photo(tmp_path / "a.tif"))[0, :, 0].tolist() == [0, 102, 255]


def test_profiles_are_applied(tmp_path):
    red, green, blue = scene().split()
    Image.merge("RGB", (green, red, blue)).save(tmp_path / "a.png", icc_profile=swapped_profile())
    assert distance(read_photo(tmp_path / "a.png"), scene()) < 0.5

    inks = scene().convert("CMYK")
    inks.save(tmp_path / "b.tif", icc_profile=cmyk_profile())
    srgb = ImageCms.createProfile("sRGB")
    expected = ImageCms.profileToProfile(inks, BytesIO(cmyk_profile()), srgb, outputMode="RGB")
    assert distance(read_photo(tmp_path / "b.tif"), expected) == 0 < distance(expected, scene()) - 10


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF"])
def test_the_contents_decide_the_format(format, tmp_path):
    scene().save(tmp_path / "a.heic", format, quality=95)
    assert distance(read_photo(tmp_path / "a.heic"), scene()) < 8


def test_formats_that_start_programs_are_refused(tmp_path):
    scene().save(tmp_path / "a.jpg", "EPS")
    with pytest.raises(ValueError, match=r"a\.jpg.*is not JPEG"):
        read_photo(tmp_path / "a.jpg")


@pytest.mark.parametrize(
    ("name", "tags"),
    [
        ("a.dng", {}),
        ("a.NEF", {}),
        ("a.tif", {Base.DNGVersion: b"\1\4\0\0"}),
        ("a.jpg", {Base.NewSubfileType: 1}),
    ],
)
def test_a_raw_files_thumbnail_is_never_taken_for_the_photograph(name, tags, tmp_path):
    scene().save(tmp_path / name, "TIFF", tiffinfo=tags)
    with pytest.raises(ValueError, match=f"{name}.*RAW file"):
        read_photo(tmp_path / name)


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF"])
def test_half_a_file_is_refused(format):
    scene(320, 200).save(file := BytesIO(), format)
    for read in read_photo, lambda contents: Original(contents).glance(8):
        with pytest.raises(ValueError, match="cannot be read"):
            read(file.getvalue()[: file.tell() // 2])


def test_without_libvips_the_error_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "pyvips", None)
    libvips.vips.cache_clear()
    scene().save(file := BytesIO(), "TIFF")
    with pytest.raises(ValueError, match=r"need libvips: pip install 'pyvips\[binary\]'"):
        read_photo(file.getvalue())


def test_heic_says_what_to_install(tmp_path, monkeypatch):
    (tmp_path / "a.jpg").write_bytes(b"\0\0\0\x18ftypheic\0\0\0\0mif1heic")
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    with pytest.raises(ValueError, match=r"a\.jpg.*pip install pillow-heif"):
        read_photo(tmp_path / "a.jpg")


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("suffix", [".jpg", ".png", ".tif"])
def test_pillows_limit_is_neither_used_nor_changed(suffix, tmp_path, monkeypatch):
    path = save_oriented(scene(), 6, tmp_path / f"a{suffix}")
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 10)
    assert read_photo(path).size == (96, 64)
    with pytest.raises(Image.DecompressionBombError):
        Image.open(path)


def test_past_our_limit_the_header_is_enough_to_refuse(tmp_path):
    scene().save(path := tmp_path / "a.png")
    contents = path.read_bytes()
    header = b"IHDR" + struct.pack(">II", 40_000, 25_001) + contents[24:29]
    path.write_bytes(contents[:12] + header + struct.pack(">I", zlib.crc32(header)) + contents[33:])
    with pytest.raises(ValueError, match=r"a\.png.*40000x25001.*1,000,000,000 pixels"):
        read_photo(path)


@pytest.mark.parametrize("progressive", [False, True])
def test_a_jpeg_may_lack_its_end_marker_but_not_its_picture(progressive, tmp_path):
    scene(320, 200).save(path := tmp_path / "a.jpg", progressive=progressive, quality=95)
    whole, contents = read_photo(path), path.read_bytes()
    path.write_bytes(contents[:-2])
    assert distance(read_photo(path, allow_missing_end=True), whole) == 0
    if progressive:  # a sequential one can decode without its marker
        with pytest.raises(ValueError, match="truncated"):
            read_photo(path)
    path.write_bytes(contents[: len(contents) // 2])
    with pytest.raises(ValueError, match=r"picture is missing|truncated"):
        read_photo(path, allow_missing_end=True)
    assert not ImageFile.LOAD_TRUNCATED_IMAGES
