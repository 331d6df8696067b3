"""The cropper from Python: the same picture gives the same crop however it is stored, and keeps its looks."""

from io import BytesIO

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image, ImageCms
from PIL.ExifTags import Base

from fastcrop.training import Cropper, create_model, load_model, save_model
from fastcrop.training.inference.request import Request
from fastcrop.training.photos import normalise, read_photo, square_pixels
from tests.training.pictures import (
    cmyk_profile,
    distance,
    save_cropper,
    save_oriented,
    scene,
    swapped_profile,
)
from tests.training.samples import TINY_BACKBONE


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    return save_cropper(tmp_path_factory.mktemp("weights") / "tiny.safetensors")


@pytest.fixture(scope="module")
def cropper(weights):
    return Cropper(weights, device="cpu")


def saved(result):
    """The best crop's file, opened."""
    suffix, contents = next(result.files())
    image = Image.open(BytesIO(contents))
    assert Image.registered_extensions()[suffix] == image.format
    return image


def assert_alike(actual, expected, pixels, score):
    assert actual.crops[0].box == pytest.approx(expected.crops[0].box, abs=pixels)
    assert actual.crops[0].score == pytest.approx(expected.crops[0].score, abs=score)


def test_the_crop_is_the_models_best_box_and_follows_the_pixels(cropper, weights):
    photo = scene(960, 640)
    corners, scores = load_model(weights)(normalise(square_pixels(photo, 32)[None])).ranked()
    ((box, score),) = (result := cropper(photo)).crops
    assert box == pytest.approx((corners[0, 0] * torch.tensor([960, 640] * 2)).tolist(), abs=0.5)
    assert score == pytest.approx(scores[0, 0].item())
    assert distance(result.image(), photo.crop(box)) == 0
    for other in photo.rotate(180), photo.transpose(Image.Transpose.FLIP_LEFT_RIGHT), scene(960, 640, seed=1):
        assert np.abs(np.subtract(cropper(other).crops[0].box, box)).max() > 4


@pytest.mark.parametrize("aspect", [None, "1:3"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_every_orientation_gives_one_crop(orientation, aspect, cropper, tmp_path):
    photo = scene(483, 401)
    expected = cropper(photo, aspect=aspect)
    exact = cropper(save_oriented(photo, orientation, tmp_path / "a.png"), aspect=aspect)
    assert exact.crops == expected.crops
    lossy = cropper(save_oriented(photo, orientation, tmp_path / "a.jpg", subsampling=0))
    assert_alike(lossy, cropper(photo), pixels=1, score=0.005)
    for result in exact, lossy:
        assert (result.width, result.height) == photo.size
        assert ExifTags.Base.Orientation not in saved(result).getexif()
        assert distance(saved(result), photo.crop(result.crops[0].box)) < 1.5


@pytest.mark.parametrize("size", [None, (30, 50)])
def test_hidden_pixels_change_nothing_and_alpha_is_kept(size, cropper, tmp_path):
    pixels = np.dstack([scene(), scene(seed=1).getchannel(0)])
    pixels[20:44, 30:66, 3] = 0
    Image.fromarray(pixels).save(tmp_path / "a.png")
    pixels[20:44, 30:66, :3] ^= 0x80
    Image.fromarray(pixels).save(tmp_path / "b.png")
    a, b = (cropper(tmp_path / name, top=3, size=size) for name in ("a.png", "b.png"))
    assert a.crops == b.crops
    assert saved(b).getchannel("A").getextrema()[0] == 0
    assert distance(read_photo(saved(a)), read_photo(saved(b))) == 0
    if size is None:
        assert distance(saved(b), Image.fromarray(pixels).crop(b.crops[0].box)) == 0


@pytest.mark.parametrize(("name", "dtype"), [("a.png", "<u2"), ("a.tif", "<u2"), ("a.tif", ">u2")])
def test_a_sixteen_bit_ramp_crops_as_its_eight_bit_version_and_stays_deep(name, dtype, cropper, tmp_path):
    ramp = np.linspace(0, 65535, 300).astype(dtype)[None].repeat(200, 0)
    Image.fromarray(ramp).save(tmp_path / name)
    result = cropper(tmp_path / name)
    assert result.crops == cropper(Image.fromarray((ramp >> 8).astype(np.uint8))).crops
    assert result.crops != cropper(Image.new("L", (300, 200), "white")).crops
    left, top, right, bottom = result.crops[0].box
    assert distance(saved(result), ramp[top:bottom, left:right]) == 0
    resized = cropper(tmp_path / name, size=(40, 30))
    left, _, right, _ = resized.crops[0].box
    assert np.asarray(saved(resized)).mean() == pytest.approx(ramp[:, left:right].mean(), rel=0.005)


def test_cmyk_is_analysed_as_srgb_and_saved_with_its_profile(cropper, tmp_path):
    scene(480, 320).convert("CMYK").save(path := tmp_path / "a.jpg", icc_profile=cmyk_profile(), quality=98)
    with Image.open(path) as inks:
        srgb = ImageCms.createProfile("sRGB")
        looks = ImageCms.profileToProfile(inks, BytesIO(cmyk_profile()), srgb, outputMode="RGB")
    assert_alike(result := cropper(path), cropper(looks), pixels=1, score=0.002)
    assert abs(result.crops[0].score - cropper(scene(480, 320)).crops[0].score) > 0.002
    assert (saved(result).mode, saved(result).info["icc_profile"]) == ("CMYK", cmyk_profile())
    assert distance(read_photo(saved(result)), looks.crop(result.crops[0].box)) < 1.5


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".webp", ".tif"])
def test_a_profile_is_kept(suffix, cropper, tmp_path):
    scene().save(path := tmp_path / f"a{suffix}", icc_profile=swapped_profile())
    result = cropper(path, size=(20, 20))
    assert saved(result).info["icc_profile"] == result.image().info["icc_profile"] == swapped_profile()


def test_heic(cropper, tmp_path):
    pillow_heif = pytest.importorskip("pillow_heif")
    exif = Image.Exif()
    exif[Base.Orientation] = 6
    stored = pillow_heif.from_pillow(scene(240, 160).rotate(90, expand=True))
    stored.save(tmp_path / "a.heic", exif=exif.tobytes(), quality=95, chroma=444)
    assert_alike(result := cropper(tmp_path / "a.heic"), cropper(scene(240, 160)), pixels=1, score=0.005)
    assert distance(read_photo(saved(result)), scene(240, 160).crop(result.crops[0].box)) < 3


@pytest.mark.parametrize("size", [(640, 480), (100, 400), (1, 1), (3, 3), (3000, 2), (1, 900)])
def test_the_size_is_exact_and_comes_from_inside(size, cropper):
    result = cropper(scene(*size), size="100x400", heat=True)
    left, top, right, bottom = result.crops[0].box
    assert 0 <= left < right <= size[0]
    assert 0 <= top < bottom <= size[1]
    assert saved(result).size == result.image().size == (100, 400)
    assert result.preview().mode == "RGB"


def test_bytes_are_cropped_as_their_file_is_and_saved_as_asked(cropper, tmp_path):
    scene().save(path := tmp_path / "a.jpg")
    result = cropper(path.read_bytes(), size=(300, 200), enlarge=False)
    assert result.crops == cropper(path, size=(300, 200)).crops
    ((suffix, contents),) = result.files(format="webp", quality=50)
    assert (suffix, Image.open(BytesIO(contents)).size, result.image().size) == (".webp", (96, 64), (96, 64))
    assert result.image().info == {}


def test_what_cannot_wait_in_memory_is_decoded_again_to_the_same_crop(cropper, monkeypatch, tmp_path):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)
    monkeypatch.setattr("fastcrop.training.inference.cropper.PIXELS_AT_ONCE", 2 * 96 * 64)
    scene().save(path := tmp_path / "a.png")
    analyses = [found for _, found in cropper.analyse([path] * 4, [Request.parse()], for_saving=True)]
    assert 0 < sum(found.original.held_pixels for found in analyses) <= 2 * 96 * 64
    for original, (result,) in analyses:
        (picture,) = original.stills(result.cuts())
        assert distance(picture.images()[0], scene().crop(result.crops[0].box)) == 0


@pytest.mark.filterwarnings("error")
def test_cutting_is_not_held_to_pillows_pixel_limit(cropper, monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 10)
    assert cropper(scene(), size=(20, 20)).image().size == (20, 20)


@pytest.mark.filterwarnings("ignore:fastcrop skipped")
@pytest.mark.parametrize("prior", ["none", "saliency", "mcab"])
def test_batches_match_single_photographs_and_errors_keep_their_place(prior, tmp_path):
    cropper = Cropper(save_cropper(tmp_path / "w.safetensors", prior), batch_size=2)
    for seed in range(3):
        scene(seed=seed).save(tmp_path / f"{seed}.png")
    options = {"top": 3, "aspect": 1, "heat": True}
    sources, results = zip(*cropper.map([tmp_path, "missing.jpg", scene(seed=3)], **options), strict=True)
    assert isinstance(results[3], ValueError)
    for seed, result in enumerate(results[:3] + results[4:]):
        alone = cropper(scene(seed=seed), **options)
        assert [crop.box for crop in result.crops] == [crop.box for crop in alone.crops]
        assert len(result.crops) == 3
        assert prior.replace("none", "No prior") in result.heat.label
    assert sources[:4] == (*(str(tmp_path / f"{seed}.png") for seed in range(3)), "missing.jpg")


def test_the_preview_shows_the_best_box_and_the_heat(cropper):
    result = cropper(scene(640, 400).convert("L"), heat=True)
    preview = result.preview()
    left, top, _, bottom = result.crops[0].box
    assert preview.getpixel((left + 1, 28 + (top + bottom) // 2)) == (255, 225, 25)
    rows, columns = result.heat.weights.shape
    row, column = divmod(result.heat.weights.argmax().item(), columns)
    red, _, blue = preview.getpixel((648 + column * 640 // columns, 28 + row * 400 // rows))
    assert red > blue
    assert "saliency" in result.heat.label


def test_a_size_that_the_format_cannot_hold_names_the_photograph(cropper, tmp_path):
    scene().save(tmp_path / "a.webp")
    with pytest.raises(ValueError, match=r"a\.webp: its crop cannot be saved as WEBP"):
        saved(cropper(tmp_path / "a.webp", size=(20_000, 1)))


def test_what_is_skipped_or_left_out_is_warned_of(cropper, tmp_path):
    (tmp_path / "sub").mkdir()
    (tmp_path / "raw.dng").touch()
    scene().save(tmp_path / "sub" / "a.gif", save_all=True, append_images=[scene(seed=1)])
    with pytest.warns(UserWarning, match=r"skipped 1 in .*raw\.dng .*RAW"):
        ((_, result),) = cropper.map(tmp_path, recursive=True, top=2)
    with pytest.warns(UserWarning, match=r"a\.gif: saved without its animation") as caught:
        assert len(list(result.files(format="jpeg"))) == 2
    assert len(caught) == 1


def test_misuse_is_named(cropper, weights, tmp_path):
    with pytest.raises(ValueError, match=r"missing\.jpg.*No such file"):
        cropper("missing.jpg")
    with pytest.raises(ValueError, match=r"Cropper\.map"):
        cropper(tmp_path)
    with pytest.raises(TypeError, match="got BytesIO"):
        cropper(BytesIO(b"two\nlines"))
    with pytest.raises(ValueError, match="heat=True"):
        cropper(scene()).preview()
    with pytest.raises(FileNotFoundError, match="nowhere"):
        Cropper(tmp_path / "nowhere")
    save_model(create_model("vmamba", **TINY_BACKBONE), tmp_path / "other")
    with pytest.raises(ValueError, match="type vmamba, not an AesCrop"):
        Cropper(tmp_path / "other")
    broken = Cropper(weights)
    broken.model.score_head.bias.data.fill_(torch.nan)
    with pytest.raises(ValueError, match="not finite"):
        broken(scene())


@pytest.mark.parametrize("size", [(1, 1), (20_000, 3), (3, 20_000), (500, 400)])
def test_the_packaged_model_crops_blank_and_odd_photographs(size):
    starter, photo = Cropper(device="cpu"), Image.new("RGB", size, "white")
    for options in {"top": 100}, {"aspect": "1000:1"}, {"size": "50x60"}:
        for (left, top, right, bottom), score in starter(photo, **options).crops:
            assert 0 <= left < right <= size[0]
            assert 0 <= top < bottom <= size[1]
            assert 0 <= score <= 1
