"""The teacher's training, on the raters' scores of every crop."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fastcrop.ops.autocast import without_autocast
from fastcrop.training.crops.ranking_loss import ranking_loss, standardised, weighted_losses
from fastcrop.training.crops.ranking_recipe import RankingRecipe
from fastcrop.training.crops.teacher.encoders import encoded_photos
from fastcrop.training.crops.teacher.network import COMPONENTS, Teacher, TeacherConfig
from fastcrop.training.data.boxes import mirrored
from fastcrop.training.data.cache import Photos
from fastcrop.training.recipe import Batch, Preset
from fastcrop.training.schedule import Schedule

PRESETS = {
    "default": Preset(
        "the packaged model's teacher",
        TeacherConfig(),
        Schedule(
            epochs=16,
            learning_rate=2e-3,
            warmup_steps=90,
            weight_decay=0.05,
            max_gradient_norm=0,
            decay="cosine",
        ),
    )
}
_PHOTOS_FOR_COMPONENTS = 256


@dataclass
class TeacherRecipe(RankingRecipe):
    config: TeacherConfig

    draws = 1 + COMPONENTS
    summary = "Train the small croppers' teacher on GAIC: a head on DINOv2 and ResNet-18, which it downloads."
    presets = PRESETS

    def build_model(self) -> Teacher:
        model, data = Teacher(self.config), self.load("train")
        model.fit_projections(
            data.batch(torch.arange(0, len(data), math.ceil(len(data) / _PHOTOS_FOR_COMPONENTS)))
        )
        return model

    def photos(self, paths: Sequence[Path]) -> Photos:
        return encoded_photos(paths)

    def losses(self, model: Any, batch: Batch) -> Batch:
        flipped, gains = batch["random"][:, 0] < 0.5, batch["random"][:, None, None, 1:]
        with without_autocast(flipped.device):
            components = model.components(batch) * (1 + self.config.noise * math.sqrt(12) * (gains - 0.5))
            # A mirrored map stands in for the map of the mirrored photograph.
            cues = model.to_cues(torch.where(flipped[:, None, None, None], components.flip(2), components))
            corners = torch.where(flipped[:, None, None], mirrored(batch["corners"]), batch["corners"])
            wanted = standardised(batch["scores"])
            terms = {
                "ranking": ranking_loss(model.scorer(cues, corners, batch["size"]), wanted),
                "importance": ranking_loss(model.score_by_importance(cues, corners, batch["size"]), wanted),
            }
        return weighted_losses(terms, {"ranking": 1.0, "importance": 0.5}, batch["examples"])

    def score(self, model: Any, batch: Batch, corners: Tensor) -> Tensor:
        with without_autocast(corners.device):
            return model.scorer(model.to_cues(model.components(batch)), corners, batch["size"])
