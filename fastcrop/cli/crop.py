"""Find the best crops of photographs, and save them."""

import atexit
import gc
import os
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Iterator, Mapping
from itertools import chain
from pathlib import Path
from typing import Any

from fastcrop.cli.photo_inputs import STANDARD_STREAM, PhotoInputs, add_photo_arguments
from fastcrop.cli.photo_report import PhotoReport
from fastcrop.training.heap import keep_freed_memory
from fastcrop.training.inference import Cropper, Scorer
from fastcrop.training.inference.crop_job import CropJob, Cropped
from fastcrop.training.inference.request import Request
from fastcrop.training.photos.encoding import Encoding
from fastcrop.training.photos.finding import Skipped
from fastcrop.training.photos.outputs import OutputFolder
from fastcrop.training.runtime.storage import write_atomically

_DEFAULT_FOLDER = Path("crops")


def add_arguments(parser: ArgumentParser) -> None:
    add_photo_arguments(parser)
    add = parser.add_argument_group("which crops").add_argument
    add("--top", type=int, default=1, metavar="K", help="how many distinct crops of each shape (default: 1)")
    add("--aspect", action="append", default=[], metavar="W:H", help="a shape, such as 16:9; may be repeated")
    add("--size", action="append", default=[], metavar="WxH", help="a shape and its pixels; may be repeated")
    add("--zoom", action="store_true", help="let the model go tighter than the largest window of that shape")
    add("--focus", metavar="X,Y", help="a point to centre on, in pixels of the upright photograph")
    add("--keep", metavar="BOX", help="LEFT,TOP,RIGHT,BOTTOM in those pixels, which every crop holds")
    add("--weights", type=Path, metavar="FILE", help="a ranker or an AesCrop (default: the packaged model)")
    add("--score-weights", type=Path, metavar="FILE", help="SAMP-Net, to rate each crop from 1 to 5")
    add = parser.add_argument_group("what is saved").add_argument
    add("--out", type=Path, metavar="DIR", help=f"where files go (default: ./{_DEFAULT_FOLDER})")
    add("-o", "--output", metavar="FILE", help="the file for a single crop, or - for standard output")
    add("--format", help="jpeg, png, webp, avif, tiff or gif (default: like the photograph)")
    add("--quality", type=int, metavar="Q", help="1 to 100, for lossy formats (default: like the photograph)")
    add("--no-enlarge", action="store_true", help="leave a crop that is smaller than --size as it is")
    add("--json", action="store_true", help="print JSON Lines, and save crops only with --out or --output")
    add("--preview", action="store_true", help="also save a picture of the ranked boxes and the heat map")
    add("--overwrite", action="store_true", help="replace files, though never an input or another's crop")
    add("--skip-existing", action="store_true", help="pass over photographs whose files are there, to resume")


def run(args: Namespace) -> int:
    atexit.register(gc.freeze)  # collecting torch's modules on the way out takes longer than a photograph
    keep_freed_memory()
    options = {name: getattr(args, name) for name in ("top", "zoom", "focus", "keep")}
    requests = Request.for_shapes(args.aspect, args.size, enlarge=not args.no_enlarge, **options)
    if str(args.out) == STANDARD_STREAM:
        args.out, args.output = None, STANDARD_STREAM
    elif args.photos == [STANDARD_STREAM] and not (args.out or args.output or args.json):
        args.output = STANDARD_STREAM
    job, inputs = _folder_job(args, requests) if args.output is None else _file_job(args, requests)
    cropper = Cropper(args.weights, device=args.device)
    scorer = Scorer(args.score_weights, device=args.device) if args.score_weights else None

    with PhotoReport("crop", inputs, as_json=args.json) as report:
        for outcome in job.run(cropper, inputs.sources):
            if isinstance(outcome, BrokenPipeError):
                raise outcome
            if isinstance(outcome, Skipped):
                report.skipped(outcome)
            elif not isinstance(outcome, Cropped):
                report.failed(outcome)
            elif scorer and (error := _rate(outcome, scorer)):
                report.failed(error)
            else:
                silent = args.json or args.output == STANDARD_STREAM
                report.done(outcome.record, *(() if silent else _lines(outcome.record)))
    return report.status


def _folder_job(args: Namespace, requests: Mapping[str, Request]) -> tuple[CropJob, PhotoInputs]:
    encoding, with_crops = Encoding.parse(args.format, args.quality), args.out is not None or not args.json
    out = (args.out or _DEFAULT_FOLDER) if with_crops or args.preview else None
    if args.skip_existing and out is None:
        raise ValueError("--skip-existing needs files to look for: give --out as well as --json")
    inputs = PhotoInputs.gather(args, out)
    folder = None if out is None else OutputFolder(out, inputs.photos, overwrite=args.overwrite)
    return CropJob(requests, encoding, folder, with_crops, args.preview, args.skip_existing), inputs


def _file_job(args: Namespace, requests: Mapping[str, Request]) -> tuple[CropJob, PhotoInputs]:
    (photo, *more), to_stream = args.photos, args.output == STANDARD_STREAM
    if more or os.path.isdir(photo) or len(requests) > 1 or args.top > 1 or args.preview:
        raise ValueError("one file holds one crop of one photograph: for more, name a folder with --out")
    if args.out is not None or args.skip_existing:
        raise ValueError("--out and --skip-existing are for a folder, and --output names a file")
    encoding = Encoding.parse(args.format, args.quality)
    if to_stream and (args.json or sys.stdout.isatty()):
        raise ValueError("standard output is a terminal, or carries --json: name a file with --output")
    if not to_stream and (suffix := Path(args.output).suffix):
        named = Encoding.parse(suffix, args.quality)
        if encoding.format not in (None, named.format):
            raise ValueError(f"--format {args.format} does not match the name {args.output}")
        encoding = named
    deliver = _to_standard_output if to_stream else _to_file(args.output, photo, args.overwrite)
    return CropJob(requests, encoding, deliver=deliver), PhotoInputs.gather(args, None)


def _to_standard_output(contents: bytes) -> str:
    sys.stdout.buffer.write(contents)
    sys.stdout.buffer.flush()
    return STANDARD_STREAM


def _to_file(name: str, photo: str, overwrite: bool) -> Callable[[bytes], str]:
    path = Path(name).resolve()
    if not os.path.basename(name) or (path.exists() and not path.is_file()):
        raise ValueError(f"{name!r} is not a file: --out takes a folder, and --output - is standard output")
    if path.exists():
        source = 0 if photo == STANDARD_STREAM else photo  # standard input's descriptor
        if os.path.exists(source) and os.path.samefile(source, path):
            raise FileExistsError(f"{name} is the photograph itself, which is never replaced")
        if not overwrite:
            raise FileExistsError(f"{name} exists; --overwrite replaces it")

    def write(contents: bytes) -> str:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, contents)
        return name

    return write


def _rate(cropped: Cropped, scorer: Scorer) -> ValueError | None:
    images = chain.from_iterable(result.images() for result in cropped.results)
    try:
        for crop, image in zip(cropped.record["crops"], images, strict=True):
            crop["composition"] = round(scorer(image).score, 4)
    except ValueError as error:
        return error
    return None


def _lines(record: dict[str, Any]) -> Iterator[str]:
    yield f"{record['path']}  {record['width']}x{record['height']}"
    for crop in record["crops"]:
        left, top, right, bottom = crop["box"]
        composition = f"  composition {crop['composition']:.2f} of 5" if "composition" in crop else ""
        place = f"{right - left}x{bottom - top} at {left},{top}"
        yield f"  {crop['file']}  {place}  score {crop['score']:.2f}{composition}"
    if "preview" in record:
        yield f"  {record['preview']}"
