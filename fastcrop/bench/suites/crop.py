"""`fastcrop crop` as a whole: one photograph from a cold start, and folders of them."""

import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from fastcrop.bench.harness.case import Settings
from fastcrop.bench.harness.job import Job
from fastcrop.bench.harness.photo_files import write_photos
from fastcrop.bench.peers import croppers
from fastcrop.training import Cropper
from fastcrop.training.heap import keep_freed_memory
from fastcrop.training.inference.crop_job import CropJob
from fastcrop.training.inference.request import Request
from fastcrop.training.photos.finding import Found
from fastcrop.training.photos.outputs import OutputFolder

TITLE = "fastcrop crop"
_SIZE = (4032, 3024)  # a phone's
_THUMBNAIL = 400
# Each kind's suffix, how many times smaller its sides are, and how many times fewer there are of it.
_OTHER_KINDS = {
    "small JPEG": (".jpg", 4, 1),
    "PNG": (".png", 2, 3),
    "WebP": (".webp", 2, 3),
    "HEIC": (".heic", 2, 3),
}


def cases(settings: Settings) -> Iterator[Job]:
    keep_freed_memory()  # as the command does; the peers gain by it too
    count, device = 4 if settings.quick else 48, settings.device
    finders: dict[str, Callable[[], croppers.Finder]] = {"plain loop": partial(croppers.same_model, device)}
    if find_spec("smartcrop"):
        finders["smartcrop"] = croppers.smartcrop
    job = partial(Job, unit="photos", warm_up=not settings.quick)
    with TemporaryDirectory() as scratch:
        (out := Path(scratch, "theirs")).mkdir()

        def thumbnails(kind: str, paths: list[Path], size: tuple[int, int]) -> Job:
            ours = partial(_crop, paths, Request.parse(size=(_THUMBNAIL, _THUMBNAIL)), True, device)
            peers = {"libvips": partial(croppers.libvips_attention, paths, out, _THUMBNAIL)}
            return job(
                f"Thumbnails, {kind}",
                len(paths),
                ours=ours,
                peers=peers,
                remark=partial(_describe, paths, size),
            )

        paths = write_photos(Path(scratch, "JPEG"), count, _SIZE)
        cold = [
            "-m",
            "fastcrop",
            "crop",
            str(paths[0]),
            "--device",
            device.type,
            "--out",
            str(out),
            "--overwrite",
        ]
        floor = {"import torch alone": partial(_launch, ["-c", "import torch"])}
        yield job("Cold start", 1, ours=partial(_launch, cold), peers=floor)
        for name, target in ("Folder, boxes", None), ("Folder, saved", out):
            ours = partial(_crop, paths, Request.parse(), target is not None, device)
            peers = {
                peer: partial(croppers.one_at_a_time, make, paths, target) for peer, make in finders.items()
            }
            yield job(name, count, ours=ours, peers=peers, remark=partial(_describe, paths, _SIZE))
        yield thumbnails("JPEG", paths, _SIZE)
        for kind, (suffix, smaller, fewer) in _OTHER_KINDS.items():
            if suffix != ".heic" or find_spec("pillow_heif"):
                size = _SIZE[0] // smaller, _SIZE[1] // smaller
                yield thumbnails(kind, write_photos(Path(scratch, kind), count // fewer, size, suffix), size)


def _crop(paths: Sequence[Path], request: Request, saving: bool, device: torch.device) -> None:
    """What the command does once it has started, loading the model included."""
    with TemporaryDirectory() as out:
        folder = OutputFolder(Path(out), [Found(path) for path in paths])
        for outcome in CropJob({"": request}, folder=folder, with_crops=saving).run(
            Cropper(device=device.type), paths
        ):
            if isinstance(outcome, Exception):
                raise outcome


def _describe(paths: Sequence[Path], size: tuple[int, int]) -> str:
    megabytes = sum(path.stat().st_size for path in paths) / len(paths) / 1e6
    return f"{len(paths)} of {size[0]}x{size[1]}, {megabytes:.1f} MB each"


def _launch(arguments: list[str]) -> None:
    if (done := subprocess.run([sys.executable, *arguments], capture_output=True, text=True)).returncode:
        raise RuntimeError(done.stderr)
