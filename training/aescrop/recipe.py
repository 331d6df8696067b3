"""Training AesCrop on GAIC: the presets, and what the trainer needs to know about the task."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Any

from torch import Tensor

from fastcrop.training.aescrop import gaic
from fastcrop.training.aescrop.data import crop_data
from fastcrop.training.aescrop.loss import crop_losses
from fastcrop.training.aescrop.metrics import accuracies, constant_box_accuracies
from fastcrop.training.aescrop.network import AesCrop, AesCropConfig
from fastcrop.training.aescrop.targets import Targets
from fastcrop.training.backbones import VMamba, VMambaConfig, load_pretrained
from fastcrop.training.cache import file_fingerprint, fingerprint
from fastcrop.training.extras import import_extra
from fastcrop.training.jitter import JITTER_DRAWS, jitter_colours
from fastcrop.training.models import load_model
from fastcrop.training.photos import normalise
from fastcrop.training.pictures import draw_boxes
from fastcrop.training.recipe import Batch, Figures, Recipe, Split
from fastcrop.training.schedule import Schedule

PRESETS = {
    "paper": (AesCropConfig(), Schedule()),
    "starter": (
        AesCropConfig(
            image_size=128,
            backbone=VMambaConfig(width=32, depths=(1, 2, 4), drop_path_rate=0.1),
            prior="saliency",
            width=128,
            heads=4,
            layers=3,
            feedforward=256,
            queries=40,
            dropout=0.0,
        ),
        Schedule(epochs=60, batch_size=8, learning_rate=2e-4, backbone_learning_rate=5e-4, warmup_steps=20),
    ),
}


@dataclass
class CropRecipe(Recipe):
    """The cropping stage. MCAB needs `classifier_weights`: a VMamba classifier saved by `save_model`."""

    config: AesCropConfig
    backbone_weights: Path | None = None
    classifier_weights: Path | None = None

    monitor = "acc_mean"
    draws = JITTER_DRAWS

    def build_model(self) -> AesCrop:
        if self.config.prior == "mcab" and self.classifier_weights is None:
            raise ValueError(
                "the MCAB prior needs a trained composition classifier: give one with --classifier-weights "
                "FILE, or train without one with --prior saliency or --prior none"
            )
        if self.config.prior != "mcab" and self.classifier_weights is not None:
            raise ValueError(
                f"--classifier-weights is for --prior mcab, and the prior is {self.config.prior}"
            )
        import_extra("scipy.optimize")  # now, not after reading the whole dataset
        config, classifier = self.config, None
        if self.classifier_weights is not None:
            classifier = load_model(self.classifier_weights)
            if not isinstance(classifier, VMamba) or classifier.config.num_classes == 0:
                raise ValueError(f"{self.classifier_weights} does not hold a VMamba classifier")
            config = replace(config, classifier=classifier.config)
        model = AesCrop(config)
        if model.classifier is not None and classifier is not None:
            model.classifier.load_state_dict(classifier.state_dict())
        if self.backbone_weights is not None:
            load_pretrained(model.backbone, self.backbone_weights)
        return model

    def inputs(self) -> dict[str, Any]:
        return {
            **{f"{s}_data": fingerprint(chain(*gaic.list_split(self.root, s))) for s in ("train", "val")},
            "backbone_weights": file_fingerprint(self.backbone_weights),
            "classifier_weights": file_fingerprint(self.classifier_weights),
        }

    def load(self, split: str) -> Split:
        return crop_data(gaic.list_split(self.root, split), self.config)

    def losses(self, model: Any, batch: Batch) -> Batch:
        images, targets = normalise(jitter_colours(batch["pixels"], batch["random"])), _targets(batch)
        losses = crop_losses(model(images, batch.get("saliency")), targets)
        share = targets.good.sum().clamp(min=1) / batch["good_crops"]
        return {name: share * loss for name, loss in losses.items()}

    def predict(self, model: Any, batch: Batch) -> Batch:
        return {"corners": model(normalise(batch["pixels"]), batch.get("saliency")).ranked()[0]}

    def figures(self, predictions: Batch, data: Split) -> Figures:
        return accuracies(predictions["corners"], _targets(data.labels))

    def baselines(self, data: Split) -> dict[str, Figures]:
        return {"constant box": constant_box_accuracies(_targets(data.labels))}

    def notes(self) -> list[str]:
        start = self.backbone_weights or "scratch, with random weights (see --backbone-weights)"
        return [
            f"Photographs are resized to {self.config.image_size} px. Attention prior: {self.config.prior}.",
            f"The backbone starts from {start}.",
            "acc_K_N is in percent, against exactly N crops: ties go by the order of the label file.",
        ]

    def pictures(self, predictions: Batch, batch: Batch) -> Tensor:
        """The best-rated crop in green, and the model's first in red."""
        return draw_boxes(batch["pixels"], lime=batch["corners"][:, :1], red=predictions["corners"][:, :1])


def _targets(tensors: Mapping[str, Tensor]) -> Targets:
    return Targets(*(tensors[name] for name in Targets._fields))
