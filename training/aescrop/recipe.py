"""The third stage: cropping, on GAIC."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Any

from torch import Tensor

from fastcrop.training.aescrop import gaic
from fastcrop.training.aescrop.data import crop_data
from fastcrop.training.aescrop.handover import load_classifier, start_from_detector
from fastcrop.training.aescrop.loss import crop_losses
from fastcrop.training.aescrop.metrics import TIE_RULES, accuracies, constant_box_accuracies
from fastcrop.training.aescrop.network import MCAB_PRIORS, AesCrop, AesCropConfig
from fastcrop.training.aescrop.stage import SMALL_MODEL, SMALL_SCHEDULE, Stage
from fastcrop.training.aescrop.targets import Targets
from fastcrop.training.cache import file_fingerprint, fingerprint
from fastcrop.training.extras import import_extra
from fastcrop.training.photos import normalise
from fastcrop.training.pictures import draw_boxes
from fastcrop.training.recipe import Batch, Figures, Split
from fastcrop.training.schedule import Schedule

PRESETS = {
    "paper": (AesCropConfig(), Schedule()),
    "small": (SMALL_MODEL, SMALL_SCHEDULE),
    "starter": (replace(SMALL_MODEL, prior="saliency"), SMALL_SCHEDULE),
}


@dataclass
class CropRecipe(Stage):
    """MCAB needs the first stage's `classifier_weights`. `detector_weights` are the second stage's."""

    config: AesCropConfig
    classifier_weights: Path | None = None
    detector_weights: Path | None = None

    monitor = "acc_mean"

    def build_model(self) -> AesCrop:
        self._check_starting_weights()
        import_extra("scipy.optimize")  # now, not after reading the whole dataset
        if self.classifier_weights is None:
            model = AesCrop(self.config)
        else:
            classifier = load_classifier(self.classifier_weights, self.config.image_size)
            model = AesCrop(replace(self.config, classifier=classifier.config))
            model.get_submodule("classifier").load_state_dict(classifier.state_dict())
        self.start_backbone(model.backbone)
        if self.detector_weights is not None:
            start_from_detector(model, self.detector_weights)
        return model

    def _check_starting_weights(self) -> None:
        prior = self.config.prior
        if prior in MCAB_PRIORS and self.classifier_weights is None:
            raise ValueError(
                "the MCAB prior needs a trained composition classifier: make one with `fastcrop train "
                "composition --data KU_PCP --out DIR` and give --classifier-weights DIR/best.safetensors, "
                "or train without one with --prior saliency or --prior none"
            )
        if prior not in MCAB_PRIORS and self.classifier_weights is not None:
            raise ValueError(
                f"--classifier-weights is for --prior mcab or mcab-top, and the prior is {prior}"
            )
        if self.detector_weights is not None and self.backbone_weights is not None:
            raise ValueError("--detector-weights include the backbone: leave --backbone-weights out")

    def inputs(self) -> dict[str, Any]:
        return {
            **{f"{s}_data": fingerprint(chain(*gaic.list_split(self.root, s))) for s in ("train", "val")},
            "backbone_weights": file_fingerprint(self.backbone_weights),
            "classifier_weights": file_fingerprint(self.classifier_weights),
            "detector_weights": file_fingerprint(self.detector_weights),
        }

    def load(self, split: str) -> Split:
        return crop_data(gaic.list_split(self.root, split), self.config)

    def losses(self, model: Any, batch: Batch) -> Batch:
        batch = self.augment(batch)
        return crop_losses(
            model(batch["images"], batch.get("saliency")), targets_of(batch), batch["good_crops"]
        )

    def predict(self, model: Any, batch: Batch) -> Batch:
        return {"corners": model(normalise(batch["pixels"]), batch.get("saliency")).ranked()[0]}

    def figures(self, predictions: Batch, data: Split) -> Figures:
        return accuracies(predictions["corners"], targets_of(data.labels))

    def baselines(self, data: Split) -> dict[str, Figures]:
        return {"constant box": constant_box_accuracies(targets_of(data.labels))}

    def notes(self) -> list[str]:
        return [
            *super().notes(),
            f"Attention prior: {self.config.prior}.",
            f"acc_K_N is in percent; {TIE_RULES['exact']}.",
        ]

    def origin(self) -> str:
        if self.detector_weights is None:
            return f"{super().origin()} There is no detection pretraining (see --detector-weights)."
        return f"All but the score head starts from {self.detector_weights}."

    def pictures(self, predictions: Batch, batch: Batch) -> Tensor:
        """The best-rated crop in green, and the model's first in red."""
        return draw_boxes(batch["pixels"], lime=batch["corners"][:, :1], red=predictions["corners"][:, :1])


def targets_of(tensors: Mapping[str, Tensor]) -> Targets:
    return Targets(*(tensors[name] for name in Targets._fields))
