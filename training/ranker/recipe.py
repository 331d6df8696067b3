"""The ranker's training: it imitates the teacher on random views, and the raters on whole photographs."""

from argparse import ArgumentParser
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fastcrop.ops.autocast import without_autocast
from fastcrop.training.crops.ranking_loss import ranking_loss, standardised
from fastcrop.training.crops.regions import CUES
from fastcrop.training.data.boxes import mirrored
from fastcrop.training.data.cache import Arrays, Photos, file_fingerprint
from fastcrop.training.data.squares import square_photos
from fastcrop.training.photos import normalise
from fastcrop.training.photos.jitter import JITTER_DRAWS, jitter_colours
from fastcrop.training.ranker.encoders import CELLS, encoded_photos
from fastcrop.training.ranker.network import Ranker, RankerConfig
from fastcrop.training.ranker.ranking_recipe import RankingRecipe
from fastcrop.training.ranker.teacher import COMPONENTS, Teacher
from fastcrop.training.ranker.views import VIEW_DRAWS, Views
from fastcrop.training.recipe import Batch, Preset, Split
from fastcrop.training.schedule import Schedule
from fastcrop.training.weights import load_as

PRESETS = {
    "starter": Preset(
        "the model that comes with the package",
        RankerConfig(),
        Schedule(
            epochs=200,
            learning_rate=3e-3,
            backbone_learning_rate=3e-3,
            warmup_steps=50,
            weight_decay=0.05,
            max_gradient_norm=2.0,
            optimizer="muon",
            decay="cosine",
            average_decay=0.998,
            validate_every=5,
        ),
    )
}
_WEIGHTS = {"ranking": 1.0, "components": 2.0, "cues": 2.0, "importance": 0.5}


@dataclass
class RankerRecipe(RankingRecipe):
    config: RankerConfig
    teacher_weights: Path | None = None

    draws = VIEW_DRAWS + JITTER_DRAWS
    summary = "Train a ranker, a cropper that scores candidate boxes, on GAIC."
    presets = PRESETS

    @classmethod
    def add_flags(cls, parser: ArgumentParser) -> None:
        add = parser.add_argument
        add("--teacher-weights", type=Path, metavar="FILE", help="from train teacher")
        add("--image-size", type=int, metavar="PIXELS", help="the side that photographs are resized to")

    @cached_property
    def teacher(self) -> Teacher:
        advice = "make one with `fastcrop train teacher`, and give --teacher-weights DIR/best.safetensors"
        if self.teacher_weights is None:
            raise ValueError(f"the ranker learns from a trained teacher: {advice}")
        return load_as(self.teacher_weights, [Teacher], f"a teacher: {advice}")

    def build_model(self) -> Ranker:
        model = Ranker(self.config)
        model.scorer.load_state_dict(self.teacher.scorer.state_dict())
        return model

    def inputs(self) -> dict[str, Any]:
        return super().inputs() | {"teacher_weights": file_fingerprint(self.teacher_weights)}

    def photos(self, paths: Sequence[Path]) -> Photos:
        return square_photos(paths, self.config.image_size)

    def load(self, split: str) -> Split:
        data = super().load(split)
        if split == "train" and self.teacher_weights is not None:
            data.photos = [self._lessons(data.photos[0].paths)]
        return data

    def _lessons(self, paths: Sequence[Path]) -> Photos:
        """The teacher's "maps" of each photograph, beside "pixels" with some detail to spare for zooming."""
        side, places = self.config.image_size * 4 // 3, {path: index for index, path in enumerate(paths)}
        sources, teacher = Split([], [encoded_photos(paths), square_photos(paths, side)]), self.teacher

        @torch.no_grad()
        def prepare(path: Path) -> Arrays:
            source = sources.batch(torch.tensor([places[path]]))
            components = teacher.components(source)[0]
            maps = torch.cat([components, teacher.to_cues(components)], dim=-1).half()
            return {"maps": maps, "pixels": source["pixels"][0], "size": source["size"][0]}

        settings = {"for": "ranker", "size": side, "teacher": file_fingerprint(self.teacher_weights)}
        lessons = Photos(paths, prepare, settings)
        lessons.build()
        return lessons

    def losses(self, model: Any, batch: Batch) -> Batch:
        views = Views.draw(batch["random"][:, :VIEW_DRAWS])
        pixels = views.of(batch["pixels"], self.config.image_size)
        features = model.backbone.forward_features(
            normalise(jitter_colours(pixels, batch["random"][:, VIEW_DRAWS:]))
        )
        components, cues = model.to_components(features).float(), model.to_cues(features).float()
        with without_autocast(cues.device):
            wanted_components, wanted_cues = views.of(batch["maps"], cues.shape[1]).split(
                [COMPONENTS, CUES], -1
            )
            corners = torch.where(views.flipped[:, None, None], mirrored(batch["corners"]), batch["corners"])
            taught = model.scorer(views.of(batch["maps"][..., COMPONENTS:], CELLS), corners, batch["size"])
            rated = standardised(batch["scores"])
            wanted = torch.where(views.whole[:, None] | rated.isinf(), rated, taught)
            terms = {
                "ranking": ranking_loss(model.scorer(cues, corners, batch["size"]), wanted),
                "components": (components - wanted_components).square().mean((1, 2, 3)),
                "cues": (cues - wanted_cues)[..., 1:].square().mean((1, 2, 3)),
                "importance": _divergence(cues[..., 0].flatten(1), wanted_cues[..., 0].flatten(1)),
            }
        means = {name: term.sum() / batch["examples"] for name, term in terms.items()}
        return {"loss": torch.stack([_WEIGHTS[name] * mean for name, mean in means.items()]).sum(), **means}

    def score(self, model: Any, batch: Batch, corners: Tensor) -> Tensor:
        return model.score(normalise(batch["pixels"]), batch["size"], corners)[0]


def _divergence(logits: Tensor, wanted: Tensor) -> Tensor:
    return F.kl_div(logits.log_softmax(1), wanted.log_softmax(1), reduction="none", log_target=True).sum(1)
