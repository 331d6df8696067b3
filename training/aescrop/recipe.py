"""The third stage: cropping, on GAIC."""

from argparse import ArgumentParser, BooleanOptionalAction
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from fastcrop.training.aescrop.anchored import ANCHORED_MODEL, AnchoredAesCrop
from fastcrop.training.aescrop.distortion import DISTORTION_DRAWS, distorted
from fastcrop.training.aescrop.handover import load_classifier, start_from_detector
from fastcrop.training.aescrop.loss import anchored_losses, crop_losses
from fastcrop.training.aescrop.network import MCAB_PRIORS, AesCrop, AesCropConfig
from fastcrop.training.aescrop.stage import PAPER, SMALL, SMALL_MODEL, SMALL_SCHEDULE, Stage
from fastcrop.training.crops.gaic_recipe import GaicRecipe, targets_of
from fastcrop.training.data.cache import file_fingerprint
from fastcrop.training.recipe import Batch, Preset
from fastcrop.training.runtime.extras import import_extra
from fastcrop.training.schedule import Schedule

PRESETS = {
    "paper": Preset(PAPER, AesCropConfig(), Schedule()),
    "small": Preset(SMALL, SMALL_MODEL, SMALL_SCHEDULE),
    "starter": Preset(
        "anchored queries, which learn from GAIC alone in minutes",
        ANCHORED_MODEL,
        Schedule(
            epochs=30,
            learning_rate=2e-3,
            backbone_learning_rate=2e-3,
            warmup_steps=50,
            weight_decay=0.05,
            max_gradient_norm=2.0,
            optimizer="muon",
            decay="cosine",
            average_decay=0.995,
            validate_every=30,
        ),
        {"flips": True, "distort": True},
    ),
}


@dataclass
class CropRecipe(GaicRecipe, Stage):
    """MCAB needs the first stage's `classifier_weights`. `detector_weights` are the second stage's."""

    config: AesCropConfig
    classifier_weights: Path | None = None
    detector_weights: Path | None = None
    distort: bool = False  # also recolour, shrink and move an anchored model's training photographs

    summary = "Train the AesCrop cropper on GAIC."
    presets = PRESETS

    @classmethod
    def add_flags(cls, parser: ArgumentParser) -> None:
        add = parser.add_argument
        add(
            "--prior",
            choices=["mcab", "mcab-top", "saliency", "learnt", "none"],
            help="what guides attention; mcab-top is the most probable class's map alone",
        )
        add("--classifier-weights", type=Path, metavar="FILE", help="from train composition; mcab needs them")
        add("--detector-weights", type=Path, metavar="FILE", help="from train detection (default: none)")
        add("--distort", action=BooleanOptionalAction, help="recolour and move photographs (anchored only)")
        super().add_flags(parser)

    def __post_init__(self) -> None:
        self.draws += DISTORTION_DRAWS * self.distort

    def build_model(self) -> AesCrop | AnchoredAesCrop:
        self._check_starting_weights()
        if self.config.anchored:
            anchored = AnchoredAesCrop(self.config)
            self.start_backbone(anchored.backbone)
            return anchored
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
        if self.config.anchored and self.detector_weights is not None:
            raise ValueError("--detector-weights are for learnt queries, and this model's are anchored")
        if self.distort and not self.config.anchored:
            raise ValueError("--distort is for anchored queries, and this model's are learnt")
        if self.config.distilled:
            raise ValueError("a distilled model needs a teacher: use `fastcrop train distilled`")
        if self.detector_weights is not None and self.backbone_weights is not None:
            raise ValueError("--detector-weights include the backbone: leave --backbone-weights out")

    def inputs(self) -> dict[str, Any]:
        return super().inputs() | {
            "backbone_weights": file_fingerprint(self.backbone_file),
            "classifier_weights": file_fingerprint(self.classifier_weights),
            "detector_weights": file_fingerprint(self.detector_weights),
        }

    def losses(self, model: Any, batch: Batch) -> Batch:
        batch = self.augment(batch)
        if self.distort:
            random = batch["random"][:, -DISTORTION_DRAWS:]
            batch["images"], batch["corners"] = distorted(batch["images"], batch["corners"], random)
        if self.config.anchored:
            encoding = model.encode(batch["images"])
            scores = model.decode(encoding, batch["size"], batch["corners"])
            return anchored_losses(scores, encoding.importance, targets_of(batch), batch["examples"])
        return crop_losses(
            model(batch["images"], batch.get("saliency")), targets_of(batch), batch["good_crops"]
        )

    def notes(self) -> list[str]:
        return [*super().notes(), f"Attention prior: {self.config.prior}."]

    def origin(self) -> str:
        if self.config.anchored:
            return super().origin()
        if self.detector_weights is None:
            return f"{super().origin()} There is no detection pretraining (see --detector-weights)."
        return f"All but the score head starts from {self.detector_weights}."
