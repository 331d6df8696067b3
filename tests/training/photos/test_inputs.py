"""Reading photographs, their saliency and colour jitter."""

import math

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image

from fastcrop.training.photos import normalise, read_photo
from fastcrop.training.photos.jitter import adjust_colours, jitter_colours
from fastcrop.training.saliency import shrunken_grey, spectral_saliency


def test_photograph_is_turned_upright(tmp_path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.fromarray(np.array([[0, 255]], dtype=np.uint8)).save(tmp_path / "turned.png", exif=exif)
    assert np.asarray(read_photo(tmp_path / "turned.png")).tolist() == [[[0, 0, 0]], [[255, 255, 255]]]


def test_sixteen_bit_grey_is_scaled(tmp_path):
    Image.fromarray(np.array([[0, 257 * 100, 65535]], dtype=np.uint16)).save(tmp_path / "deep.png")
    assert np.asarray(read_photo(tmp_path / "deep.png"))[0, :, 0].tolist() == [0, 100, 255]


def test_normalisation_is_imagenets():
    white = normalise(torch.full((1, 1, 1, 3), 255, dtype=torch.uint8))
    assert white[0, :, 0, 0].tolist() == pytest.approx([2.2489, 2.4286, 2.64], abs=1e-4)


def test_saliency_matches_samp_nets_code(real_data):
    (saliency,) = spectral_saliency(read_photo(real_data / "GAIC/images/test/210333.jpg"))
    values = [saliency.mean(), saliency.max(), saliency[56, 56], saliency[112, 112], saliency[168, 56]]
    assert values == pytest.approx([0.3614, 0.9299, 0.3618, 0.1535, 0.2419], abs=5e-5)


def test_saliency_finds_a_lone_object():
    pixels = np.random.default_rng(0).integers(100, 120, (300, 600, 3), dtype=np.uint8)
    pixels[60:80, 440:460] = 255
    (saliency,) = spectral_saliency(Image.fromarray(pixels))
    assert saliency[52, 168] == saliency.max() > 2 * saliency[112:].mean()


@pytest.mark.parametrize("size", [(1, 1), (5, 40), (64, 48)])
def test_saliency_of_tiny_and_blank_photographs(size):
    noise = np.random.default_rng(0).integers(0, 256, (*size, 3), dtype=np.uint8)
    saliency = spectral_saliency(Image.fromarray(noise))
    assert saliency.shape == (1, 224, 224)
    assert 0 <= saliency.min() <= saliency.max() <= 1
    assert spectral_saliency(Image.new("RGB", size, "teal")).eq(0).all()


def test_each_image_gets_its_own_colour_adjustment():
    pixels = torch.tensor([[[200, 100, 50], [0, 40, 80]]], dtype=torch.uint8).expand(4, 1, 2, 3)
    saturation, hue, contrast = torch.tensor([[1, 0, 1, 1], [0, 0, 2 * math.pi / 3, 0], [1, 1, 1, 1.5]])
    colours = pixels[0].float()
    grey = colours @ torch.tensor([[0.299], [0.587], [0.114]])
    expected = [colours, grey.expand(1, 2, 3), colours.roll(1, -1), 1.5 * colours - 0.5 * grey.mean()]
    actual = adjust_colours(pixels, saturation, hue, contrast)
    torch.testing.assert_close(actual, torch.stack(expected).clamp(0, 255), atol=1e-3, rtol=0)


def test_jitter_leaves_one_image_in_eight_alone():
    pixels = torch.tensor([[[200, 100, 50], [0, 40, 80]]], dtype=torch.uint8).expand(2000, 1, 2, 3)
    unchanged = (jitter_colours(pixels, torch.rand(2000, 6)) - pixels).abs().amax((1, 2, 3)) < 1e-3
    assert unchanged.float().mean().item() == pytest.approx(1 / 8, abs=0.025)


@pytest.mark.parametrize("size", [(2, 12), (1, 4), (5, 40), (14, 14), (300, 600), (301, 600), (683, 1024)])
def test_saliency_shrinks_exactly_as_opencv_does(size):
    cv2 = pytest.importorskip("cv2")
    pixels = np.random.default_rng(0).integers(0, 256, (*size, 3), dtype=np.uint8)
    shrunk = [max(side // 6, 1) for side in reversed(size)]
    expected = cv2.resize(cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY), shrunk, interpolation=cv2.INTER_AREA)
    np.testing.assert_array_equal(shrunken_grey(Image.fromarray(pixels)), expected)
