"""Training AesCrop on GAIC: the presets, and what the trainer needs to know about the task."""

import hashlib
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fastcrop.training.aescrop import gaic
from fastcrop.training.aescrop.data import CropData
from fastcrop.training.aescrop.loss import crop_losses
from fastcrop.training.aescrop.metrics import accuracies, constant_box_accuracies
from fastcrop.training.aescrop.network import AesCrop, AesCropConfig
from fastcrop.training.backbones import VMamba, VMambaConfig, load_pretrained
from fastcrop.training.devices import mixed_precision
from fastcrop.training.extras import import_extra
from fastcrop.training.models import load_model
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
class CropRecipe:
    """The cropping stage. MCAB needs `classifier_weights`: a VMamba classifier saved by `save_model`."""

    root: Path
    config: AesCropConfig
    backbone_weights: Path | None = None
    classifier_weights: Path | None = None

    monitor = "acc_mean"

    def __post_init__(self) -> None:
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
        self._examples = {split: gaic.list_split(self.root, split) for split in ("train", "val")}

    def build_model(self) -> AesCrop:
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
            **{f"{split}_data": gaic.fingerprint(examples) for split, examples in self._examples.items()},
            "backbone_weights": _digest(self.backbone_weights),
            "classifier_weights": _digest(self.classifier_weights),
        }

    def load_data(self) -> int:
        self._train, self._validation = (CropData(split, self.config) for split in self._examples.values())
        return len(self._train)

    def notes(self) -> list[str]:
        start = self.backbone_weights or "scratch, with random weights (see --backbone-weights)"
        return [
            f"{len(self._train)} photographs to train on and {len(self._validation)} to validate on, "
            f"at {self.config.image_size} px. Attention prior: {self.config.prior}.",
            f"The backbone starts from {start}.",
            "acc_K_N is in percent, against exactly N crops: ties go by the order of the label file.",
        ]

    def example_name(self, index: int) -> str:
        return self._train.examples[index].photo.name

    def losses(self, model: Any, indices: Tensor, device: torch.device) -> dict[str, Tensor]:
        images, saliency, targets = self._train.batch(indices, device, jitter=True)
        with mixed_precision(device):
            predictions = model(images, saliency)
        return crop_losses(predictions, targets)

    def validate(self, model: Any, batch_size: int, device: torch.device) -> dict[str, float]:
        ranked = []
        for indices in torch.arange(len(self._validation)).split(batch_size):
            images, saliency, _ = self._validation.batch(indices, device)
            with mixed_precision(device):
                ranked.append(model(images, saliency).ranked()[0])
        return accuracies(torch.cat(ranked).cpu(), self._validation.targets)

    def baselines(self) -> dict[str, dict[str, float]]:
        return {"constant box": constant_box_accuracies(self._validation.targets)}


def _digest(path: Path | None) -> str | None:
    return None if path is None else hashlib.sha256(path.read_bytes()).hexdigest()[:16]
