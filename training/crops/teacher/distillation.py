"""Learning from the teacher: a student imitates it on random views, and the raters on whole photographs."""

from argparse import ArgumentParser
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fastcrop.training.crops.ranking_loss import ranking_loss, standardised
from fastcrop.training.crops.ranking_recipe import RankingRecipe
from fastcrop.training.crops.regions import CUES
from fastcrop.training.crops.teacher.encoders import CELLS, encoded_photos
from fastcrop.training.crops.teacher.network import COMPONENTS, Teacher
from fastcrop.training.crops.teacher.views import Views
from fastcrop.training.data.cache import Arrays, Photos, file_fingerprint
from fastcrop.training.data.squares import square_photos
from fastcrop.training.photos import normalise
from fastcrop.training.recipe import Batch, Split
from fastcrop.training.schedule import Schedule
from fastcrop.training.weights import load_as

SCHEDULE = Schedule(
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
)
LOSS_WEIGHTS = {"ranking": 1.0, "components": 2.0, "cues": 2.0, "importance": 0.5}


@dataclass
class StudentRecipe(RankingRecipe):
    """The student is a `BoxScorer` whose `scorer` is the teacher's, frozen."""

    teacher_weights: Path | None = None

    @classmethod
    def add_flags(cls, parser: ArgumentParser) -> None:
        add = parser.add_argument
        add("--teacher-weights", type=Path, metavar="FILE", help="from train teacher")
        add("--image-size", type=int, metavar="PIXELS", help="the side that photographs are resized to")

    @cached_property
    def teacher(self) -> Teacher:
        advice = "make one with `fastcrop train teacher`, and give --teacher-weights DIR/best.safetensors"
        if self.teacher_weights is None:
            raise ValueError(f"this model learns from a trained teacher: {advice}")
        return load_as(self.teacher_weights, [Teacher], f"a teacher: {advice}")

    def inputs(self) -> dict[str, Any]:
        return super().inputs() | {"teacher_weights": file_fingerprint(self.teacher_weights)}

    def labelled_by_teacher(self, paths: Sequence[Path]) -> Photos:
        """The teacher's "maps" and "attention", beside "pixels" with some detail to spare for zooming."""
        side, places = self.config.image_size * 4 // 3, {path: index for index, path in enumerate(paths)}
        sources, teacher = Split([], [encoded_photos(paths), square_photos(paths, side)]), self.teacher

        @torch.no_grad()
        def prepare(path: Path) -> Arrays:
            source = sources.batch(torch.tensor([places[path]]))
            components = teacher.components(source)[0]
            maps = torch.cat([components, teacher.to_cues(components)], dim=-1).half()
            return {"maps": maps} | {name: source[name][0] for name in ("attention", "pixels", "size")}

        settings = {"for": "student", "size": side, "teacher": file_fingerprint(self.teacher_weights)}
        photos = Photos(paths, prepare, settings)
        photos.build()
        return photos

    def score(self, model: Any, batch: Batch, corners: Tensor) -> Tensor:
        return model.score(normalise(batch["pixels"]), batch["size"], corners)[0]


def imitation_losses(
    model: Any, batch: Batch, views: Views, rated: Tensor, components: Tensor, cues: Tensor, scores: Tensor
) -> Batch:
    """Each of LOSS_WEIGHTS' terms for each view. The raters' scores stand where a view is `rated`."""
    wanted_components, wanted_cues = views.of(batch["maps"], cues.shape[1]).split([COMPONENTS, CUES], -1)
    teachers_cues = views.of(batch["maps"][..., COMPONENTS:], CELLS)
    teachers = model.scorer(teachers_cues, views.flip(batch["corners"]), batch["size"])
    raters = standardised(batch["scores"])
    return {
        "ranking": ranking_loss(scores, torch.where(rated[:, None] | raters.isinf(), raters, teachers)),
        "components": (components - wanted_components).square().mean((1, 2, 3)),
        "cues": (cues - wanted_cues)[..., 1:].square().mean((1, 2, 3)),
        "importance": divergence(cues[..., 0], wanted_cues[..., 0].flatten(1).softmax(1)),
    }


def divergence(logits: Tensor, shares: Tensor) -> Tensor:
    """Kullback and Leibler's, for each photograph, of a softmax over its cells from the wanted shares."""
    return F.kl_div(logits.flatten(1).log_softmax(1), shares.flatten(1), reduction="none").sum(1)
