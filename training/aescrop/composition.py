"""The first stage: the composition classifier, on KU-PCP."""

from argparse import ArgumentParser, Namespace
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fastcrop.training.aescrop.classifier import CompositionClassifier
from fastcrop.training.aescrop.handover import load_composition_classifier
from fastcrop.training.aescrop.stage import PAPER, SMALL, SMALL_MODEL, SMALL_SCHEDULE, Stage
from fastcrop.training.backbones.vmamba import EncoderConfig
from fastcrop.training.data import kupcp
from fastcrop.training.data.cache import file_fingerprint, fingerprint
from fastcrop.training.data.squares import square_photos
from fastcrop.training.evaluation.report import Evaluation, Report
from fastcrop.training.photos import normalise
from fastcrop.training.recipe import Batch, Figures, Preset, Split
from fastcrop.training.schedule import Schedule

PRESETS = {
    "paper": Preset(PAPER, EncoderConfig(), Schedule()),
    "small": Preset(
        SMALL,
        EncoderConfig(SMALL_MODEL.image_size, SMALL_MODEL.backbone),
        replace(SMALL_SCHEDULE, epochs=30),
    ),
}


@dataclass
class CompositionRecipe(Stage):
    config: EncoderConfig

    monitor = "accuracy"
    summary = "Train AesCrop's composition classifier on KU-PCP."
    dataset = "KU-PCP, as downloaded"
    presets = PRESETS

    def build_model(self) -> CompositionClassifier:
        model = CompositionClassifier(self.config)
        self.start_backbone(model.backbone)
        return model

    def inputs(self) -> dict[str, Any]:
        photos = {split: [e.photo for e in kupcp.list_split(self.root, split)] for split in ("train", "val")}
        return {
            **{f"{split}_data": fingerprint(paths) for split, paths in photos.items()},
            "labels": file_fingerprint(kupcp.label_file(self.root, "train")),
            "backbone_weights": file_fingerprint(self.backbone_file),
        }

    def load(self, split: str) -> Split:
        paths, flags = zip(*kupcp.list_split(self.root, split), strict=True)
        photos = square_photos(paths, self.config.image_size, allow_missing_end=True)
        photos.build()
        return Split([path.name for path in paths], [photos], {"flags": torch.tensor(flags)})

    def losses(self, model: Any, batch: Batch) -> Batch:
        shares = batch["flags"] / batch["flags"].sum(1, keepdim=True)
        logits = model(self.augment(batch)["images"])
        return {"loss": F.cross_entropy(logits, shares, reduction="sum") / batch["examples"]}

    def predict(self, model: Any, batch: Batch) -> Batch:
        return {"logits": model(normalise(batch["pixels"]))}

    def figures(self, predictions: Batch, data: Split) -> Figures:
        return _accuracy(predictions["logits"], data.labels["flags"])

    def baselines(self, data: Split) -> dict[str, Figures]:
        flags = data.labels["flags"]
        return {"commonest class": _accuracy(flags.sum(0).expand_as(flags), flags)}

    def notes(self) -> list[str]:
        return [
            *super().notes(),
            "accuracy is the percentage whose most probable class is one of their labels.",
        ]


def _accuracy(logits: Tensor, flags: Tensor) -> Figures:
    return {"accuracy": 100 * flags.gather(1, logits.argmax(1, keepdim=True)).double().mean().item()}


def _add_evaluation_flags(parser: ArgumentParser) -> None:
    parser.add_argument("--weights", type=Path, required=True, metavar="FILE", help="from train composition")


def _evaluate(args: Namespace, device: torch.device) -> Report:
    model = load_composition_classifier(args.weights).to(device)
    return Report.of(CompositionRecipe(args.data, model.config), model, "KU-PCP", args.split, args.batch_size)


EVALUATION = Evaluation("A composition classifier's accuracy on KU-PCP.", _add_evaluation_flags, _evaluate)
