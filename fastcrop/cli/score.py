"""Score the composition of photographs from 1 to 5, with SAMP-Net."""

from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from fastcrop.cli.photo_inputs import PhotoInputs, add_photo_arguments
from fastcrop.cli.photo_report import PhotoReport
from fastcrop.training.inference.pipeline import Failure, map_photos
from fastcrop.training.inference.scorer import Score, Scorer
from fastcrop.training.photos.formats import File, name_of
from fastcrop.training.photos.marks import digest
from fastcrop.training.photos.outputs import OutputFolder
from fastcrop.training.runtime.progress import counting

_DEFAULT_FOLDER = Path("scores")
_PATTERNS_SHOWN = 3


def add_arguments(parser: ArgumentParser) -> None:
    add_photo_arguments(parser)
    add = parser.add_argument
    add(
        "--weights",
        type=Path,
        metavar="FILE",
        help="a training run's weights (default: the authors', fetched once)",
    )
    add("--json", action="store_true", help="print JSON Lines")
    add("--sort", action="store_true", help="best first, in one line each unless --json is given")
    add("--preview", action="store_true", help="save a picture of the dominant pattern and the saliency")
    add("--out", type=Path, metavar="DIR", help=f"save those pictures here (default: ./{_DEFAULT_FOLDER})")
    add("--overwrite", action="store_true", help="replace existing pictures, though never an input")


def run(args: Namespace) -> int:
    out = args.out or (_DEFAULT_FOLDER if args.preview else None)
    inputs = PhotoInputs.gather(args, out)
    folder = None if out is None else OutputFolder(out, inputs.photos, overwrite=args.overwrite)
    scores = Scorer(args.weights, device=args.device).map(inputs.sources)
    outcomes = (outcome for _, outcome in map_photos(partial(_record, folder=folder), scores))
    if args.sort:
        finished = []
        with counting("score", len(inputs.photos)) as advance:
            for outcome in outcomes:
                finished.append(outcome)
                advance(1)
        finished.sort(key=lambda outcome: 0 if isinstance(outcome, Failure) else -outcome["score"])
    with PhotoReport("score", inputs, as_json=args.json) as report:
        for outcome in finished if args.sort else outcomes:
            if isinstance(outcome, Failure):
                report.failed(outcome)
            else:
                report.done(outcome, *_lines(outcome, brief=args.sort))
    return report.status


def _record(source: File, result: Score, folder: OutputFolder | None) -> dict[str, Any]:
    """One photograph's JSON record. With a folder, its picture is written too."""
    record = {
        "path": name_of(source),
        "score": round(result.score, 4),
        "distribution": [round(share, 4) for share in result.distribution],
        "attributes": {name: round(value, 4) for name, value in result.attributes.items()},
        "patterns": {name: round(weight, 4) for name, weight in result.patterns.items()},
    }
    if folder is not None:
        record["preview"] = str(
            folder.write_picture(source, "_score.jpg", result.preview(source), digest("score"))
        )
    return record


def _lines(record: dict[str, Any], *, brief: bool) -> Iterator[str]:
    yield f"{record['score']:.2f} of 5  {record['path']}"
    if brief:
        return
    strongest = sorted(record["patterns"].items(), key=lambda item: -item[1])[:_PATTERNS_SHOWN]
    details = {
        "ratings": [f"{level}: {share:.0%}" for level, share in enumerate(record["distribution"], start=1)],
        "patterns": [f"{name} {weight:.0%}" for name, weight in strongest],
        "attributes": [f"{name} {value:+z.2f}" for name, value in record["attributes"].items()],
        "picture": [record["preview"]] if "preview" in record else [],
    }
    yield from (f"  {title:<11}{', '.join(items)}" for title, items in details.items() if items)
