"""What AesCrop's three training stages share."""

from argparse import ArgumentParser, BooleanOptionalAction
from dataclasses import KW_ONLY, dataclass
from pathlib import Path

import torch
from torch import Tensor

from fastcrop.training.aescrop.network import AesCropConfig
from fastcrop.training.backbones import VMamba, VMambaConfig, load_pretrained
from fastcrop.training.backbones.pretrained import backbone_file
from fastcrop.training.data import boxes
from fastcrop.training.photos import normalise
from fastcrop.training.photos.jitter import JITTER_DRAWS, jitter_colours
from fastcrop.training.recipe import Batch, Recipe
from fastcrop.training.schedule import Schedule

PAPER = "the paper's model and schedule"
SMALL = "a model that trains on a CPU, and fits the other stages' small ones"
# Every stage's "small" preset is cut from these, so that each takes the others' weights.
SMALL_MODEL = AesCropConfig(
    image_size=128,
    backbone=VMambaConfig(width=32, depths=(1, 2, 4), drop_path_rate=0.1),
    width=128,
    heads=4,
    layers=3,
    feedforward=256,
    queries=40,
    dropout=0.0,
)
SMALL_SCHEDULE = Schedule(
    epochs=60, batch_size=8, learning_rate=2e-4, backbone_learning_rate=5e-4, warmup_steps=20
)


@dataclass
class Stage(Recipe):
    backbone_weights: Path | None = None
    _: KW_ONLY
    flips: bool = False  # mirror half of the training photographs, left to right
    jitter: bool = True  # vary their saturation, hue and contrast

    draws = JITTER_DRAWS + 1

    @classmethod
    def add_flags(cls, parser: ArgumentParser) -> None:
        add = parser.add_argument
        add("--backbone", metavar="NAME", help="a VMamba variant in place of the preset's")
        add(
            "--backbone-weights",
            type=Path,
            metavar="FILE",
            help="a VMamba checkpoint, or imagenet to download the authors' (default: none)",
        )
        add("--image-size", type=int, metavar="PIXELS", help="the side that photographs are resized to")
        if any(isinstance(preset.config, AesCropConfig) for preset in cls.presets.values()):
            add("--layers", type=int, metavar="N", help="the decoder's depth")
        add("--flips", action=BooleanOptionalAction, help="mirror half of the training photographs")
        add("--jitter", action=BooleanOptionalAction, help="vary their saturation, hue and contrast")

    @property
    def backbone_file(self) -> Path | None:
        return backbone_file(self.backbone_weights, self.config.backbone)

    def start_backbone(self, backbone: VMamba) -> None:
        if (file := self.backbone_file) is not None:
            load_pretrained(backbone, file)

    def augment(self, batch: Batch) -> Batch:
        """The batch with the network's "images", and with any "saliency" and "corners" flipped to match."""
        pixels, random = batch["pixels"], batch["random"]
        if self.flips:
            batch = _flipped(batch, random[:, JITTER_DRAWS] < 0.5)
            pixels = batch["pixels"]
        if self.jitter:
            pixels = jitter_colours(pixels, random[:, :JITTER_DRAWS])
        return batch | {"images": normalise(pixels)}

    def notes(self) -> list[str]:
        return [f"Photographs are resized to {self.config.image_size} px.", self.origin()]

    def origin(self) -> str:
        start = self.backbone_weights or "scratch, with random weights (see --backbone-weights)"
        return f"The backbone starts from {start}."


def _flipped(batch: Batch, chosen: Tensor) -> Batch:
    mirrored = {"pixels": batch["pixels"].flip(2)}
    if "saliency" in batch:
        mirrored["saliency"] = batch["saliency"].flip(3)
    if "corners" in batch:
        mirrored["corners"] = boxes.mirrored(batch["corners"])
    return batch | {
        name: torch.where(chosen.view(-1, *[1] * (tensor.ndim - 1)), tensor, batch[name])
        for name, tensor in mirrored.items()
    }
