"""Other ways to crop a folder of photographs."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps

from fastcrop.bench.harness.photo_files import JPEG_QUALITY
from fastcrop.training.inference.proposals import crop_batch, load_cropping_model, prepare
from fastcrop.training.inference.request import Request
from fastcrop.training.photos import libvips
from fastcrop.training.photos.pixels import Box

Finder = Callable[[Image.Image], Box]

_LIBVIPS_SAVING = {
    ".jpg": {"Q": JPEG_QUALITY},
    ".webp": {"Q": 85},
    ".png": {},
}  # the qualities that we save at


def libvips_attention(paths: Sequence[Path], out: Path, side: int) -> None:
    """A photograph to each of torch's threads, as ours are. libvips's wheels cannot decode HEIC."""
    vips, options = libvips.vips(), {"height": side, "crop": "attention"}

    def crop(path: Path) -> None:
        if path.suffix == ".heic":
            heif = import_module("pillow_heif").open_heif(path)  # which owns the memory
            decoded = libvips.from_array(np.asarray(heif))
            thumbnail, suffix = decoded.copy(interpretation="srgb").thumbnail_image(side, **options), ".jpg"
        else:
            thumbnail, suffix = vips.Image.thumbnail(str(path), side, **options), path.suffix
        thumbnail.write_to_file(str(out / (path.stem + suffix)), **_LIBVIPS_SAVING[suffix])

    concurrency = vips.concurrency_get()
    vips.concurrency_set(1)
    try:
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            list(pool.map(crop, paths))
    finally:
        vips.concurrency_set(concurrency)


def one_at_a_time(make_finder: Callable[[], Finder], paths: Sequence[Path], out: Path | None) -> None:
    find = make_finder()
    for path in paths:
        with Image.open(path) as photo:
            ImageOps.exif_transpose(photo, in_place=True)
            box = find(photo)
            if out is not None:
                photo.crop(box).save(out / path.name, quality=JPEG_QUALITY)


def same_model(device: torch.device) -> Finder:
    model = load_cropping_model(None).to(device)

    def find(photo: Image.Image) -> Box:
        ((((crop,),), _),) = crop_batch(model, [prepare(model, photo, photo.size)], [Request.parse()])
        return crop.box

    return find


def smartcrop() -> Finder:
    """It needs a target size, and shrinks the photograph to that before it looks: this is a small one."""
    module: Any = import_module("smartcrop")

    def find(photo: Image.Image) -> Box:
        best = module.SmartCrop().crop(photo, 100, 100)["top_crop"]
        return best["x"], best["y"], best["x"] + best["width"], best["y"] + best["height"]

    return find
