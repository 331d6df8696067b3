"""The second stage: detection pretraining, on COCO-minitrain."""

from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastcrop.training.aescrop.handover import load_detector
from fastcrop.training.aescrop.loss import set_losses
from fastcrop.training.aescrop.network import AesCropConfig, Detector
from fastcrop.training.aescrop.stage import PAPER, SMALL, SMALL_MODEL, SMALL_SCHEDULE, Stage
from fastcrop.training.data import coco
from fastcrop.training.data.cache import Arrays, file_fingerprint, fingerprint
from fastcrop.training.data.labels import check_split, hold_out, listed_photos
from fastcrop.training.data.squares import square_photos
from fastcrop.training.data.targets import Objects, pad_objects
from fastcrop.training.evaluation.report import Evaluation, Report
from fastcrop.training.photos import normalise
from fastcrop.training.photos.drawing import draw_boxes
from fastcrop.training.recipe import Batch, Figures, Preset, Split
from fastcrop.training.runtime.extras import import_extra
from fastcrop.training.schedule import Schedule

PRESETS = {
    "paper": Preset(PAPER, AesCropConfig(prior="none"), Schedule()),
    "small": Preset(SMALL, replace(SMALL_MODEL, prior="none"), replace(SMALL_SCHEDULE, epochs=10)),
}
_BOXES_DRAWN = 5
_PATHS = {
    "annotations": ("FILE", "the training JSON (default: instances_minitrain2017, then instances_train2017)"),
    "images": ("DIR", "its images (default: train2017)"),
    "val_annotations": ("FILE", "the validation JSON (default: instances_val2017, then a tenth of training)"),
    "val_images": ("DIR", "its images (default: val2017)"),
}


class Source(NamedTuple):
    annotations: Path
    images: Path
    examples: list[coco.Example]

    def paths(self) -> list[Path]:
        return listed_photos(self.images, [example.name for example in self.examples])


@dataclass
class CocoSplit(Split):
    examples: Sequence[coco.Example] = ()  # AP needs the crowds and areas that training leaves out


@dataclass
class DetectionRecipe(Stage):
    """Paths not given are looked for under `root`. Without val2017, a tenth of training validates."""

    config: AesCropConfig
    _: KW_ONLY
    flips: bool = True
    jitter: bool = False
    annotations: Path | None = None
    images: Path | None = None
    val_annotations: Path | None = None
    val_images: Path | None = None

    monitor = "ap"
    summary = "Pretrain AesCrop as an object detector on COCO-minitrain."
    dataset = "COCO-minitrain or COCO; files that are not named by a flag are looked for here"
    presets = PRESETS

    @classmethod
    def add_flags(cls, parser: ArgumentParser) -> None:
        _add_paths(parser)
        super().add_flags(parser)

    def build_model(self) -> Detector:
        for module in ("scipy.optimize", "pycocotools"):  # now, not after the first epoch
            import_extra(module)
        model = Detector(self.config)
        self.start_backbone(model.backbone)
        return model

    def inputs(self) -> dict[str, Any]:
        sources = {split: self.source(split) for split in ("train", "val")}
        return {
            **{f"{split}_data": fingerprint([s.annotations, *s.paths()]) for split, s in sources.items()},
            "backbone_weights": file_fingerprint(self.backbone_file),
        }

    def load(self, split: str) -> CocoSplit:
        source = self.source(split)
        examples, paths = source.examples, source.paths()

        def boxes(index: int, photo: Arrays) -> Tensor:
            if (size := tuple(photo["size"].tolist())) != examples[index].size:
                raise ValueError(
                    f"{paths[index]} has a width and height of {size}, and {examples[index].size} in "
                    f"{source.annotations}"
                )
            return coco.training_boxes(examples[index])

        photos = square_photos(paths, self.config.image_size)
        objects = pad_objects(photos.build(boxes))
        if not objects.valid.any():
            raise ValueError(f"{source.annotations} gives the {split} split's images no boxes at all")
        names, counts = [example.name for example in examples], {"objects": objects.valid.sum(1)}
        return CocoSplit(names, [photos], objects._asdict(), counts, examples)

    def losses(self, model: Any, batch: Batch) -> Batch:
        batch = self.augment(batch)
        objects = Objects(*(batch[name] for name in Objects._fields))
        return set_losses(model(batch["images"]), objects, count=batch["objects"])

    def predict(self, model: Any, batch: Batch) -> Batch:
        corners, scores, classes = model(normalise(batch["pixels"])).ranked()
        return {"corners": corners, "scores": scores, "classes": classes}

    def figures(self, predictions: Batch, data: Split) -> Figures:
        assert isinstance(data, CocoSplit)
        return coco.average_precisions(data.examples, **predictions)

    def notes(self) -> list[str]:
        validation = self._validation.annotations if self._validation else "a tenth of its images, held out"
        sources = filter(None, (self._training, self._validation))
        return [
            *super().notes(),
            f"Training on {self._training.annotations}; validating on {validation}.",
            *(line for s in sources for line in coco.describe_empty_boxes(s.examples, s.annotations)),
            "ap is COCO's box AP, in percent.",
        ]

    def pictures(self, predictions: Batch, batch: Batch) -> Tensor:
        """The objects in green, and the model's first few boxes in red."""
        return draw_boxes(
            batch["pixels"], lime=batch["corners"], red=predictions["corners"][:, :_BOXES_DRAWN]
        )

    def source(self, split: str) -> Source:
        check_split(split, "COCO", ("train", "val"))
        if self._validation:
            return self._training if split == "train" else self._validation
        whole = self._training
        return whole._replace(examples=hold_out(whole.examples, split, lambda e: e.name, whole.annotations))

    @cached_property
    def _training(self) -> Source:
        annotations = self.annotations or coco.find_annotations(self.root, coco.TRAINING_FILES)
        if annotations is None:
            raise FileNotFoundError(
                f"there is no {' or '.join(coco.TRAINING_FILES)} in {self.root} or its annotations folder: "
                "give the file with --annotations FILE"
            )
        return self._read(annotations, self.images, "train2017", "--images")

    @cached_property
    def _validation(self) -> Source | None:
        annotations = self.val_annotations or coco.find_annotations(self.root, coco.VALIDATION_FILES)
        if annotations is None and self.val_images is not None:
            raise ValueError("--val-images needs those images' boxes too: give --val-annotations FILE")
        return (
            None
            if annotations is None
            else self._read(annotations, self.val_images, "val2017", "--val-images")
        )

    def _read(self, annotations: Path, images: Path | None, usual: str, flag: str) -> Source:
        if (images := images or coco.find_images(self.root, usual)) is None:
            raise FileNotFoundError(
                f"there is no {usual} in {self.root} or its images folder: give the images of {annotations} "
                f"with {flag} DIR"
            )
        return Source(annotations, images, coco.read_examples(annotations))


def _add_paths(parser: ArgumentParser) -> None:
    for name, (metavar, summary) in _PATHS.items():
        parser.add_argument(f"--{name.replace('_', '-')}", type=Path, metavar=metavar, help=summary)


def _add_evaluation_flags(parser: ArgumentParser) -> None:
    parser.add_argument("--weights", type=Path, required=True, metavar="FILE", help="from train detection")
    _add_paths(parser)


def _evaluate(args: Namespace, device: torch.device) -> Report:
    import_extra("pycocotools")  # now, not after running the model
    model = load_detector(args.weights).to(device)
    recipe = DetectionRecipe(args.data, model.config, **{name: getattr(args, name) for name in _PATHS})
    report = Report.of(recipe, model, "COCO", args.split, args.batch_size)
    source = recipe.source(args.split)
    report.facts["annotations"] = str(source.annotations)
    empty = coco.describe_empty_boxes(source.examples, source.annotations)
    report.notes = [f"Box AP in percent, against {str(source.annotations)!r}.", *empty]
    return report


EVALUATION = Evaluation("A detector's box AP on COCO.", _add_evaluation_flags, _evaluate, ("train", "val"))
