"""The ranker's training."""

from dataclasses import dataclass
from typing import Any

from fastcrop.ops.autocast import without_autocast
from fastcrop.training.crops.ranking_loss import weighted_losses
from fastcrop.training.crops.teacher.distillation import (
    LOSS_WEIGHTS,
    SCHEDULE,
    StudentRecipe,
    imitation_losses,
)
from fastcrop.training.crops.teacher.views import VIEW_DRAWS, Views
from fastcrop.training.photos import normalise
from fastcrop.training.photos.jitter import JITTER_DRAWS, jitter_colours
from fastcrop.training.ranker.network import Ranker, RankerConfig
from fastcrop.training.recipe import Batch, Preset, Split

PRESETS = {"default": Preset("a small VMamba, from scratch", RankerConfig(), SCHEDULE)}


@dataclass
class RankerRecipe(StudentRecipe):
    config: RankerConfig

    draws = VIEW_DRAWS + JITTER_DRAWS
    summary = "Train a ranker, a cropper that scores candidate boxes, on GAIC."
    presets = PRESETS

    def build_model(self) -> Ranker:
        model = Ranker(self.config)
        model.scorer.load_state_dict(self.teacher.scorer.state_dict())
        return model

    def load(self, split: str) -> Split:
        data = super().load(split)
        if split == "train":
            data.photos = [self.labelled_by_teacher(data.photos[0].paths)]
        return data

    def losses(self, model: Any, batch: Batch) -> Batch:
        views = Views.draw(batch["random"][:, :VIEW_DRAWS])
        pixels = views.of(batch["pixels"], self.config.image_size)
        features = model.backbone.forward_features(
            normalise(jitter_colours(pixels, batch["random"][:, VIEW_DRAWS:]))
        )
        components, cues = model.to_components(features).float(), model.to_cues(features).float()
        with without_autocast(cues.device):
            scores = model.scorer(cues, views.flip(batch["corners"]), batch["size"])
            terms = imitation_losses(model, batch, views, views.whole, components, cues, scores)
        return weighted_losses(terms, LOSS_WEIGHTS, batch["examples"])
