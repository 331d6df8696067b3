"""What a saved crop holds: its pixels, depth, quality, frames and gain map, or a word on what it does not."""

import multiprocessing

import numpy as np
import pytest
from PIL import Image, ImageSequence, JpegImagePlugin
from PIL.ExifTags import Base

from fastcrop.training.photos import libvips, original, read_photo
from fastcrop.training.photos.original import Cut, Original
from fastcrop.training.photos.pixels import Pixels
from tests.training.photos.crops import BOX, FORMATS, crop_of, encoded, opened, save
from tests.training.pictures import distance, save_oriented, scene


def textured(width, height):
    patches = np.random.default_rng(0).integers(0, 256, (height // 24, width // 24, 3), dtype=np.uint8)
    return Image.fromarray(patches).resize((width, height))


def samples_of(contents):
    return libvips.to_array(libvips.vips().Image.new_from_buffer(contents, ""))


@pytest.mark.parametrize(
    ("mode", "format", "options"),
    [
        *[(mode, "PNG", {}) for mode in ("1", "L", "LA", "P", "RGBA")],
        ("P", "GIF", {"transparency": 3}),
        ("P", "BMP", {}),
        ("RGB", "WEBP", {"lossless": True}),
        ("RGB", "TIFF", {"compression": "jpeg"}),
        *[(mode, "TIFF", {}) for mode in ("1", "P", "LA", "RGBA", "CMYK", "LAB", "F", "I")],
    ],
)
def test_every_mode_is_cut_without_loss_and_converts_to_every_format(mode, format, options):
    source = encoded(scene().quantize(16) if mode == "P" else scene().convert(mode), format, **options)
    whole = opened(source)
    expected = whole.convert("RGBA" if whole.has_transparency_data else "RGB") if mode == "P" else whole
    assert distance(opened(crop_of(source)), expected.crop(BOX)) == 0
    for size, other in zip([(34, 27), (136, 108)] * 3, FORMATS, strict=True):
        looks = read_photo(source).crop(BOX).resize(size, Image.Resampling.LANCZOS)
        assert distance(read_photo(crop_of(source, other, size=size)).reduce(4), looks.reduce(4)) < 6, other


@pytest.mark.parametrize(
    ("bands", "kind", "saver", "format"),
    [
        *[(bands, "rgb16", saver, None) for bands in (3, 4) for saver in ("pngsave", "tiffsave")],
        (3, "rgb16", "pngsave", "tiff"),
        (2, "grey16", "pngsave", None),
        (4, "cmyk", "tiffsave", None),
    ],
)
def test_sixteen_bits_are_all_kept(bands, kind, saver, format):
    samples = np.random.default_rng(0).integers(0, 2**16, (64, 96, bands), dtype=np.uint16)
    source = getattr(libvips.from_array(samples).copy(interpretation=kind), f"{saver}_buffer")()
    np.testing.assert_array_equal(samples_of(crop_of(source, format)), samples[5:59, 9:77])
    for size in (12, 9), (99, 70):
        resized = samples_of(crop_of(source, format, size=size))
        assert (resized.dtype, resized.shape) == (np.uint16, (*size[::-1], bands))
        assert resized.mean() == pytest.approx(2**15, rel=0.03)


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_resizing_gives_the_exact_size_and_moves_nothing(dtype):
    random = np.random.default_rng(0)
    extremes = [[[20_000, 3], [1, 1]], [[3, 20_000], [3, 2]], [[1, 1], [65_500, 1]], [[900, 2], [30, 50]]]
    for old, new in random.integers(1, 400, (60, 2, 2)).tolist() + extremes:
        assert Pixels(np.zeros((*old[::-1], 1), dtype), "L").resized(tuple(new)).size == tuple(new)
    ramp = np.linspace(0, np.iinfo(dtype).max, 64)[None, :, None].repeat(64, 0).round().astype(dtype)
    for side in 7, 24, 150:
        resized = Pixels(ramp, "L").resized((side, side)).samples
        assert resized.mean() == pytest.approx(ramp.mean(), rel=0.005)


@pytest.mark.parametrize("subsampling", [0, 1, 2])
@pytest.mark.parametrize("quality", [40, 75, 95])
def test_a_jpeg_keeps_its_quality_and_does_not_outgrow_its_photograph(quality, subsampling):
    source = encoded(textured(480, 360), "JPEG", quality=quality, subsampling=subsampling, optimize=True)
    contents = crop_of(source, box=(11, 13, 450, 340))
    assert opened(contents).quantization == opened(source).quantization
    assert JpegImagePlugin.get_sampling(opened(contents)) == subsampling
    assert len(contents) < len(source)


def test_a_lossy_webp_does_not_outgrow_its_photograph():
    source = encoded(textured(480, 360), "WEBP", quality=60)
    assert len(crop_of(source, box=(11, 13, 450, 340))) < len(source)


@pytest.mark.parametrize("format", ["jpeg", "webp", "avif"])
def test_quality_is_obeyed(format):
    source = encoded(textured(96, 72), "WEBP", lossless=True)
    low, high = (crop_of(source, format, quality=quality) for quality in (10, 95))
    assert len(low) < len(high)
    assert distance(read_photo(low), read_photo(source).crop(BOX)) > distance(
        read_photo(high), read_photo(source).crop(BOX)
    )


def test_transparency_is_white_in_a_jpeg_and_named():
    contents, left_out = save(encoded(Image.new("RGBA", (96, 64), (255, 0, 0, 0)), "PNG"), "jpeg")
    assert (opened(contents).getpixel((0, 0)), left_out) == ((255, 255, 255), ["its transparency"])
    assert save(encoded(scene().convert("RGBA"), "PNG"), "jpeg")[1] == []


def test_a_faint_shadow_stays_faint_in_a_gif():
    image = Image.new("RGBA", (96, 64), (0, 0, 0, 20))
    image.paste((0, 0, 0, 0), (0, 0, 40, 64))
    contents, left_out = save(encoded(image, "PNG"), "gif")
    crop = opened(contents).convert("RGBA")
    assert (crop.getpixel((0, 0))[3], crop.getpixel((60, 0))) == (0, (235, 235, 235, 255))
    assert left_out == ["its partial transparency"]


def test_a_lossless_webp_is_told_by_its_chunks_and_not_by_stray_bytes():
    source = encoded(textured(96, 64), "WEBP", lossless=True, xmp=b"VP8 ")
    assert distance(opened(crop_of(source)), textured(96, 64).crop(BOX)) == 0
    lossy = encoded(scene(), "WEBP", save_all=True, append_images=[scene(seed=1)])
    assert not Original(lossy).header.lossless


def test_a_tiff_of_signed_bytes_is_left_to_pillow():
    source = encoded(Image.new("L", (96, 64), 90), "TIFF", tiffinfo={Base.SampleFormat: 2})
    assert opened(crop_of(source)).getextrema() == (90, 90)


@pytest.mark.parametrize("format", ["GIF", "WEBP", "PNG"])
@pytest.mark.parametrize("target", [None, "gif", "webp", "png"])
def test_an_animation_keeps_its_frames_and_timing(format, target):
    first, *rest = frames = [scene(seed=seed).quantize(64).convert("RGB") for seed in range(3)]
    source = encoded(
        first, format, save_all=True, append_images=rest, duration=[50, 120, 300], loop=4, lossless=True
    )
    contents, left_out = save(source, target)
    crop = opened(contents)
    assert (crop.format, crop.n_frames, crop.info["loop"], left_out) == ((target or format).upper(), 3, 4, [])
    for frame, expected, duration in zip(ImageSequence.Iterator(crop), frames, [50, 120, 300], strict=True):
        assert distance(frame.convert("RGB"), expected.crop(BOX)) <= (
            7 if crop.format == "WEBP" != format else 0
        )
        assert frame.info["duration"] == duration
    assert save(source, "jpeg")[1] == ["its animation"]


def test_an_animation_past_the_limit_is_refused(monkeypatch):
    monkeypatch.setattr(original, "MAX_PIXELS", 96 * 64)
    with pytest.raises(ValueError, match="an animation may have 6,144 pixels"):
        crop_of(encoded(scene(), "GIF", save_all=True, append_images=[scene(seed=1)]))


@pytest.mark.parametrize("format", ["TIFF", "MPO"])
def test_further_pictures_are_named(format):
    contents, left_out = save(encoded(scene(), format, save_all=True, append_images=[scene(seed=1)]))
    assert (getattr(opened(contents), "n_frames", 1), left_out) == (1, ["1 more picture"])


def test_a_motion_photos_video_is_named_and_not_copied():
    packet = b'http://ns.adobe.com/xap/1.0/\0<x:xmpmeta GCamera:MotionPhoto="1"/>'
    contents, left_out = save(
        encoded(scene(), "JPEG", extra=b"\xff\xe1" + (len(packet) + 2).to_bytes(2) + packet) + b"ftypmp42"
    )
    assert (b"ftyp" in contents, left_out) == (False, ["its video"])


@pytest.mark.parametrize("size", [None, (60, 48)])
@pytest.mark.parametrize("orientation", [1, 6])
def test_a_gain_map_is_cut_with_its_picture(orientation, size):
    vips = libvips.vips()
    boost = libvips.from_array(1 + np.asarray(scene(240, 160, seed=1))[..., :1].astype("f") / 40)
    light = (libvips.from_array(np.asarray(scene(240, 160))).sRGB2scRGB() * boost).copy(
        interpretation="scrgb"
    )
    light.set_type(vips.GValue.gint_type, "orientation", orientation)
    light.set_type(vips.GValue.gstr_type, "exif-ifd0-Artist", "Ann")
    source, box = light.uhdrsave_buffer(Q=95), (31, 50, 151, 146)
    source = source[:2] + b"\xff\xfe\0\x09Caption" + source[2:]

    def gains(contents, size):
        stored = opened(libvips.load("uhdr", contents).get("gainmap-data"))
        return stored.convert("L").resize(size, Image.Resampling.BILINEAR)

    contents, left_out = save(source, box=box, size=size)
    crop, whole = opened(contents), gains(source, (240, 160)).rotate(-90 * (orientation == 6), expand=True)
    actual = gains(contents, (120, 96))
    assert distance(actual, whole.crop(box)) < 2 < distance(actual, whole.crop([edge + 4 for edge in box]))
    assert distance(read_photo(contents), read_photo(source).crop(box).resize(crop.size)) < 4
    assert (left_out, crop.getexif()[Base.Artist], crop.info["comment"]) == ([], "Ann", b"Caption")
    assert sum(entry["Size"] for entry in crop.mpinfo[0xB002]) == len(contents)
    assert save(source, "png")[1] == ["its gain map"]


@pytest.mark.parametrize("orientation", [1, 3, 6, 7])
@pytest.mark.parametrize(
    ("suffix", "size"), [(".jpg", (1320, 1200)), (".jpg", (1321, 1203)), (".bmp", (1321, 1203))]
)
def test_a_thumbnail_from_the_overview_is_of_its_box(suffix, size, orientation, tmp_path):
    photo, box = textured(*size), (203, 117, 1003, 917)
    path = save_oriented(photo, orientation if suffix == ".jpg" else 1, tmp_path / f"a{suffix}")
    (picture,) = Original(path).stills([Cut(box, (100, 100))])
    exact, moved = (
        photo.crop([edge + by for edge in box]).resize((100, 100), Image.Resampling.LANCZOS) for by in (0, 4)
    )
    assert distance(picture.images()[0], exact) < 0.6 * distance(moved, exact)


@pytest.mark.parametrize(
    ("format", "sides", "reductions"),
    [("JPEG", [400, 90], [2]), ("JPEG", [90, 600, 1100], [2, 1]), ("PNG", [90, 600, 1100], [1])],
)
def test_crops_of_every_size_share_a_decoding(format, sides, reductions, monkeypatch):
    decoded, decode = [], original.decode
    monkeypatch.setattr(original, "decode", lambda *given: decoded.append(given[2]) or decode(*given))
    photo = Original(encoded(Image.new("L", (1300, 1200)), format))
    cuts = [Cut((0, 0, 1200, 1200), (side, side)) for side in sides]
    photo.glance(32)
    photo.release(but_for=cuts)
    assert [picture.images()[0].width for picture in photo.stills(cuts)] == sides
    assert decoded == reductions


@pytest.mark.filterwarnings("ignore:.*fork")
def test_reading_works_in_a_forked_worker():
    source = crop_of(encoded(scene(), "TIFF"), "avif")  # the encoder starts libvips's threads
    expected = read_photo(source).tobytes()
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.apply_async(read_photo, [source]).get(timeout=60).tobytes() == expected
