"""`fastcrop crop` as a whole: one photograph from a cold start, and a folder of 12-megapixel JPEGs."""

import subprocess
import sys
from collections.abc import Callable, Iterator
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from PIL import Image, ImageOps

from fastcrop.bench.harness.case import Settings
from fastcrop.bench.harness.job import Job
from fastcrop.bench.harness.photo_files import write_photos
from fastcrop.training import Cropper
from fastcrop.training.inference.cropper import CropResult
from fastcrop.training.inference.pipeline import Failure, map_photos
from fastcrop.training.inference.proposals import crop_batch, load_cropping_model, prepare
from fastcrop.training.inference.request import Request

TITLE = "fastcrop crop"
_SIZE = (4032, 3024)  # a phone's

Box = tuple[int, int, int, int]
Finder = Callable[[Image.Image], Box]


def cases(settings: Settings) -> Iterator[Job]:
    count = 4 if settings.quick else 48
    finders: dict[str, Callable[[], Finder]] = {"plain loop": partial(_same_model, settings.device)}
    if find_spec("smartcrop"):
        finders["smartcrop"] = _smartcrop
    with TemporaryDirectory() as scratch:
        folder, out = Path(scratch, "photos"), Path(scratch, "crops")
        paths = write_photos(folder, count, _SIZE)
        megabytes = sum(path.stat().st_size for path in paths) / count / 1e6
        crop = ["crop", "--device", settings.device.type]

        cold = [sys.executable, "-m", "fastcrop", *crop, str(paths[0]), "--out", str(out), "--overwrite"]
        floor = {"import torch alone": partial(_launch, [sys.executable, "-c", "import torch"])}
        yield Job("Cold start", 1, "photos", partial(_launch, cold), floor, warm_up=not settings.quick)
        for name, target in ("Folder, boxes", None), ("Folder, saved", out):
            ours = partial(_crop_folder, folder, target, settings.device)
            peers = {peer: partial(_one_at_a_time, make, paths, target) for peer, make in finders.items()}
            remark = partial("{} JPEGs of {}x{}, {:.1f} MB each".format, count, *_SIZE, megabytes)
            yield Job(name, count, "photos", ours, peers, warm_up=not settings.quick, remark=remark)


def _crop_folder(folder: Path, out: Path | None, device: torch.device) -> None:
    def save(_: object, result: CropResult) -> None:
        if out is not None:
            for suffix, contents in result.files():
                (out / (Path(str(result.source)).stem + suffix)).write_bytes(contents)

    if out is not None:
        out.mkdir(exist_ok=True)
    for _, outcome in map_photos(save, Cropper(device=device.type).map(folder)):
        if isinstance(outcome, Failure):
            raise RuntimeError(outcome)


def _launch(command: list[str]) -> None:
    if (done := subprocess.run(command, capture_output=True, text=True)).returncode:
        raise RuntimeError(done.stderr)


def _one_at_a_time(make_finder: Callable[[], Finder], paths: list[Path], out: Path | None) -> None:
    find = make_finder()
    for path in paths:
        with Image.open(path) as photo:
            ImageOps.exif_transpose(photo, in_place=True)
            box = find(photo)
            if out is not None:
                photo.crop(box).save(out / path.name, quality=95)


def _same_model(device: torch.device) -> Finder:
    model = load_cropping_model(None).to(device)

    def find(photo: Image.Image) -> Box:
        ((((crop,),), _),) = crop_batch(model, [prepare(model, photo, photo.size)], [Request.parse()])
        return crop.box

    return find


def _smartcrop() -> Finder:
    """It needs a target size, and shrinks the photograph to that before it looks: this is a small one."""
    smartcrop: Any = import_module("smartcrop")

    def find(photo: Image.Image) -> Box:
        best = smartcrop.SmartCrop().crop(photo, 100, 100)["top_crop"]
        return best["x"], best["y"], best["x"] + best["width"], best["y"] + best["height"]

    return find
