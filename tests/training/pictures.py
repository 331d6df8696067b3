"""Generated pictures and colour profiles, and a model to crop them."""

import struct
from contextlib import contextmanager
from functools import cache
from itertools import product

import numpy as np
import torch
from PIL import ExifTags, Image, ImageCms

from fastcrop.training import create_model, save_model
from tests.training.samples import TINY_AESCROP

_STORED = {  # how a camera stores an upright picture, as the EXIF standard's table gives it
    1: lambda pixels: pixels,
    2: lambda pixels: pixels[:, ::-1],
    3: lambda pixels: pixels[::-1, ::-1],
    4: lambda pixels: pixels[::-1],
    5: lambda pixels: pixels.swapaxes(0, 1),
    6: lambda pixels: np.rot90(pixels),
    7: lambda pixels: pixels[::-1, ::-1].swapaxes(0, 1),
    8: lambda pixels: np.rot90(pixels, -1),
}


def scene(width=96, height=64, seed=0):
    """Smooth patches of colour, with no symmetry."""
    patches = np.random.default_rng(seed).integers(0, 256, (4, 6, 3), dtype=np.uint8)
    return Image.fromarray(patches).resize((width, height), Image.Resampling.BICUBIC)


def save_oriented(photo, orientation, path, **options):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    stored = Image.fromarray(_STORED[orientation](np.asarray(photo)))
    stored.save(path, exif=exif, **({"quality": 98} if path.suffix == ".jpg" else {}), **options)
    return path


def distance(a, b):
    """The mean difference in levels."""
    a, b = np.asarray(a, dtype=float), np.asarray(b, dtype=float)
    assert a.shape == b.shape
    return np.abs(a - b).mean()


@cache  # a profile holds the time when it was made
def swapped_profile():
    """An RGB space whose first channel is sRGB's green, and whose second is its red."""
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    return srgb.replace(b"rXYZ", b"!XYZ").replace(b"gXYZ", b"rXYZ").replace(b"!XYZ", b"gXYZ")


def cmyk_profile():
    """A press with dull inks: an ICC 2 profile whose one table gives the Lab of each solid overprint."""
    corners = np.array(list(product((0, 1), repeat=4)))
    inks = np.array([[-30, -25, -35], [-35, 50, -5], [-5, -5, 60], [-60, 0, 0]])
    lab = ((np.array([95, 128, 128]) + corners @ inks) * [2.55, 1, 1]).clip(0, 255).astype(np.uint8)
    matrix, curve = struct.pack(">9i", *(65536 * np.eye(3, dtype=int)).flat), bytes(range(256))
    table = b"mft1" + bytes([0, 0, 0, 0, 4, 3, 2, 0]) + matrix + 4 * curve + lab.tobytes() + 3 * curve
    header = struct.pack(">I4xI12s12x4s", 144 + len(table), 0x02100000, b"scnrCMYKLab ", b"acsp")
    return header.ljust(128, b"\0") + struct.pack(">I4sII", 1, b"A2B0", 144, len(table)) + table


@contextmanager
def torch_threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def save_cropper(path, prior="none"):
    """A tiny cropping model whose boxes and scores follow the pixels, as a new one's do not."""
    torch.manual_seed(0)
    # A narrower backbone's norms magnify single grey levels.
    options = {"prior": prior, "queries": 12, "backbone": {"width": 16, "depths": (1, 1)}, "image_size": 32}
    model = create_model("aescrop", **TINY_AESCROP | options)
    with torch.no_grad():
        model.to_memory.weight.mul_(8)
        model.box_head[-1].weight.normal_(std=0.5)
        model.box_head[-1].bias[2:] = 1
        model.score_head.bias.zero_()
    save_model(model, path)
    return path
