"""Find the best crops of photographs, and save them."""

import atexit
import gc
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fastcrop.training.inference import CropResult
    from fastcrop.training.photos.outputs import OutputFolder

_DEFAULT_FOLDER = Path("crops")


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("photos", nargs="+", metavar="PHOTO", help="files, or folders of them")
    add("--top", type=int, default=1, metavar="K", help="how many distinct crops of each (default: 1)")
    add("--aspect", metavar="W:H", help="the crops' shape, such as 16:9")
    add("--size", metavar="WxH", help="their shape, and the exact size in pixels that they are saved at")
    add("--zoom", action="store_true", help="let the model go tighter than the largest window of that shape")
    add("--focus", metavar="X,Y", help="a point to centre on, in pixels of the upright photograph")
    add("--keep", metavar="BOX", help="LEFT,TOP,RIGHT,BOTTOM in those pixels, which every crop holds")
    add("--out", type=Path, metavar="DIR", help=f"where files go (default: ./{_DEFAULT_FOLDER})")
    add("--json", action="store_true", help="print JSON Lines, and save crops only if --out is given")
    add("--preview", action="store_true", help="also save a picture of the ranked boxes and the heat map")
    add("--overwrite", action="store_true", help="replace existing files, though never an input")
    add("--weights", type=Path, metavar="FILE", help="a ranker or an AesCrop (default: the starter model)")
    add("--score-weights", type=Path, metavar="FILE", help="SAMP-Net, to rate each crop from 1 to 5")
    add("--device", help="cpu, cuda or cuda:N (default: the GPU if there is one)")


def run(args: Namespace) -> int:
    from PIL import Image

    from fastcrop.cli.photo_report import PhotoReport
    from fastcrop.training import Cropper, Scorer
    from fastcrop.training.inference.pipeline import Failure, map_photos
    from fastcrop.training.photos.finding import find_photos
    from fastcrop.training.photos.outputs import OutputFolder

    atexit.register(gc.freeze)  # collecting torch's modules on the way out takes longer than a photograph
    Image.core.set_blocks_max(16)  # reuse 16 MB blocks, rather than fault in new pages for each photograph
    paths = list(dict.fromkeys(map(str, find_photos(args.photos))))
    with_crops = args.out is not None or not args.json
    cropper = Cropper(args.weights, device=args.device)
    scorer = Scorer(args.score_weights, device=args.device) if args.score_weights else None
    results = cropper.map(
        paths,
        top=args.top,
        aspect=args.aspect,
        size=args.size,
        zoom=args.zoom,
        focus=args.focus,
        keep=args.keep,
        heat=args.preview,
    )
    folder = OutputFolder(args.out or _DEFAULT_FOLDER, paths, overwrite=args.overwrite)

    def save(_: object, result: "CropResult") -> tuple["CropResult", dict[str, Any]]:
        return result, _save(result, folder, with_crops=with_crops, with_preview=args.preview)

    with PhotoReport("crop", len(paths), as_json=args.json) as report:
        for _, outcome in map_photos(save, results):
            if isinstance(outcome, Failure):
                report.failed(outcome)
                continue
            result, record = outcome
            try:
                if scorer:
                    for crop, image in zip(record["crops"], result.images(), strict=True):
                        crop["composition"] = round(scorer(image).score, 4)
            except ValueError as error:
                report.failed(error)
            else:
                report.done(record, *(() if args.json else _lines(record)))
    return report.status


def _save(
    result: "CropResult", folder: "OutputFolder", *, with_crops: bool, with_preview: bool
) -> dict[str, Any]:
    """Write one photograph's files, or none if any of their names is taken. Returns its JSON record."""
    from fastcrop.training.photos.original import saved_suffix

    path = str(result.source)
    crops: list[dict[str, Any]] = [{"box": crop.box, "score": round(crop.score, 4)} for crop in result.crops]
    record = {"path": path, "width": result.width, "height": result.height, "crops": crops}
    suffix = saved_suffix(path) if with_crops else ""
    endings = [f"_crop{rank + 1}{suffix}" for rank in range(len(crops))] if with_crops else []
    for ending in endings + ["_preview.jpg"] * with_preview:
        folder.path(path, ending)
    if with_crops:
        for crop, ending, (_, contents) in zip(crops, endings, result.files(), strict=True):
            crop["file"] = str(folder.write(path, ending, contents))
    if with_preview:
        record["preview"] = str(folder.write_picture(path, "_preview.jpg", result.preview()))
    return record


def _lines(record: dict[str, Any]) -> Iterator[str]:
    yield f"{record['path']}  {record['width']}x{record['height']}"
    for crop in record["crops"]:
        left, top, right, bottom = crop["box"]
        composition = f"  composition {crop['composition']:.2f} of 5" if "composition" in crop else ""
        place = f"{right - left}x{bottom - top} at {left},{top}"
        yield f"  {crop['file']}  {place}  score {crop['score']:.2f}{composition}"
    if "preview" in record:
        yield f"  {record['preview']}"
