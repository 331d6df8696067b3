"""Pretrain AesCrop as an object detector on COCO-minitrain."""

from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import Any

from fastcrop.cli.recipes import stage

DATA = "COCO-minitrain or COCO; files that are not named by a flag are looked for here"
PRESETS = stage.PRESETS
EVALUATION = "A detector's box AP on COCO."
_PATHS = {
    "annotations": ("FILE", "the training JSON (default: instances_minitrain2017, then instances_train2017)"),
    "images": ("DIR", "its images (default: train2017)"),
    "val_annotations": ("FILE", "the validation JSON (default: instances_val2017, then a tenth of training)"),
    "val_images": ("DIR", "its images (default: val2017)"),
}


def add_arguments(parser: ArgumentParser) -> None:
    _add_paths(parser)
    stage.add_stage_arguments(parser, decoder=True)


def load() -> tuple[Any, Any]:
    from fastcrop.training.aescrop import detection

    return detection.DetectionRecipe, detection.PRESETS


def add_eval_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--weights", type=Path, required=True, metavar="FILE", help="from fastcrop train detection")
    add("--split", choices=["train", "val"], default="val", help="default: val")
    _add_paths(parser)


def evaluate(args: Namespace, device: Any) -> Any:
    from fastcrop.training.aescrop.detection import DetectionRecipe
    from fastcrop.training.aescrop.handover import load_stage
    from fastcrop.training.aescrop.network import Detector
    from fastcrop.training.evaluation.report import Report
    from fastcrop.training.runtime.extras import import_extra

    import_extra("pycocotools")  # now, not after running the model
    model = load_stage(Detector, args.weights).to(device)
    recipe = DetectionRecipe(args.data, model.config, **{name: getattr(args, name) for name in _PATHS})
    report = Report.of(recipe, model, "COCO", args.split, args.batch_size)
    report.facts["annotations"] = str(recipe.source(args.split).annotations)
    report.notes = [f"Box AP in percent, against {report.facts['annotations']!r}."]
    return report


def _add_paths(parser: ArgumentParser) -> None:
    for name, (metavar, summary) in _PATHS.items():
        parser.add_argument(f"--{name.replace('_', '-')}", type=Path, metavar=metavar, help=summary)
