"""How the packaged model is trained: an anchored AesCrop learns from the teacher and a face detector."""

from argparse import ArgumentParser
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fastcrop.ops.autocast import without_autocast
from fastcrop.training.aescrop.anchored import ANCHORED_MODEL, AnchoredAesCrop
from fastcrop.training.aescrop.network import AesCropConfig
from fastcrop.training.backbones import load_pretrained
from fastcrop.training.crops.ranking_loss import weighted_losses
from fastcrop.training.crops.regions import importance, overlaps
from fastcrop.training.crops.teacher.distillation import (
    LOSS_WEIGHTS,
    SCHEDULE,
    StudentRecipe,
    divergence,
    imitation_losses,
)
from fastcrop.training.crops.teacher.faces import CONFIDENT, certainty, face_photos
from fastcrop.training.crops.teacher.network import COMPONENTS
from fastcrop.training.crops.teacher.views import VIEW_DRAWS, Views
from fastcrop.training.data import best_crops
from fastcrop.training.data.cache import file_fingerprint, fingerprint
from fastcrop.training.photos import normalise
from fastcrop.training.photos.jitter import JITTER_DRAWS, jitter_colours
from fastcrop.training.recipe import Batch, Preset, Split
from fastcrop.training.weights import load_exactly

PRESETS = {
    "packaged": Preset(
        "the model that comes with the package",
        replace(
            ANCHORED_MODEL,
            image_size=192,
            backbone=replace(ANCHORED_MODEL.backbone, depths=(1, 2, 4)),
            distilled=True,
        ),
        replace(SCHEDULE, epochs=72, backbone_learning_rate=2e-3, warmup_steps=100, validate_every=4),
    )
}
_LOSS_WEIGHTS = LOSS_WEIGHTS | {"subject": 1.0, "face_cells": 0.2, "face_places": 0.6}
_ZOOMS, _STRETCH = (0.5, 1.5), 0.3  # wider than the ranker's, for faces of every size in frames of any shape
_GREY_SHARE = 0.12
_ATTENTION_SHARE = 0.6  # of the subject; the rest is what the raters' scores show to matter
_SMALLEST_FACE = 0.05  # of the side: a smaller face is marked at this size, so that it still counts


@dataclass
class DistillationRecipe(StudentRecipe):
    config: AesCropConfig
    face_detector: Path | None = None
    backbone_weights: Path | None = None
    fcdb: Path | None = None

    draws = VIEW_DRAWS + JITTER_DRAWS + 2
    summary = "Train an anchored AesCrop, like the packaged one, from a teacher and a face detector."
    presets = PRESETS

    @classmethod
    def add_flags(cls, parser: ArgumentParser) -> None:
        super().add_flags(parser)
        add = parser.add_argument
        add("--face-detector", type=Path, metavar="FILE", help="YuNet's ONNX file, which labels the faces")
        add("--backbone-weights", type=Path, metavar="FILE", help="a ranker, or an earlier such model")
        add("--fcdb", type=Path, metavar="DIR", help="also learn from FCDB's training photographs")

    @property
    def detector_file(self) -> Path:
        if self.face_detector is None:
            raise ValueError("faces are labelled by YuNet: give its ONNX file with --face-detector")
        return self.face_detector

    def build_model(self) -> AnchoredAesCrop:
        if not self.config.distilled:
            raise ValueError("distilled must be true for a model that learns from a teacher")
        model = AnchoredAesCrop(self.config)
        load_exactly(model.scorer, self.teacher.scorer.state_dict(), Path(str(self.teacher_weights)))
        if self.backbone_weights is not None:
            load_pretrained(model.backbone, self.backbone_weights)
        return model

    def inputs(self) -> dict[str, Any]:
        return super().inputs() | {
            "face_detector": file_fingerprint(self.detector_file),
            "backbone_weights": file_fingerprint(self.backbone_weights),
            "fcdb": fingerprint(self._unrated_paths()),
        }

    def _unrated_paths(self) -> list[Path]:
        if self.fcdb is None:
            return []
        examples = best_crops.list_fcdb(self.fcdb, "train")
        return list(best_crops.best_crop_data(examples, self.photos, self.fcdb)[0].photos[0].paths)

    def load(self, split: str) -> Split:
        data = super().load(split)
        if split != "train":
            return data
        paths = [*data.photos[0].paths, *self._unrated_paths()]
        with_faces = face_photos(paths, self.detector_file).build(
            lambda index, arrays: bool(arrays["faces"][0, 4] >= CONFIDENT)
        )
        # An epoch shows a photograph with a face twice. One without ratings borrows another's boxes.
        order = torch.cat([torch.arange(len(paths)), torch.tensor(with_faces).nonzero()[:, 0]])
        labels = {name: tensor[order % len(data)] for name, tensor in data.labels.items()}
        paths = [paths[index] for index in order.tolist()]
        photos = [self.labelled_by_teacher(paths), face_photos(paths, self.detector_file)]
        return Split([path.name for path in paths], photos, labels | {"rated": order < len(data)})

    def losses(self, model: Any, batch: Batch) -> Batch:
        view_draws, jitter_draws, light_draws = batch["random"].split([VIEW_DRAWS, JITTER_DRAWS, 2], dim=1)
        views = Views.draw(view_draws, _ZOOMS, _STRETCH)
        pixels = jitter_colours(views.of(batch["pixels"], self.config.image_size), jitter_draws)
        encoding = model.encode(normalise(_relit(pixels, light_draws)))
        components = model.to_components(encoding.features).float()
        scores = model.decode(encoding, batch["size"], views.flip(batch["corners"]))
        with without_autocast(scores.device):
            rated = views.whole & batch["rated"]
            terms = imitation_losses(model, batch, views, rated, components, encoding.cues, scores)
            terms |= _subject_losses(encoding.subjects, batch, views)
        return weighted_losses(terms, _LOSS_WEIGHTS, batch["examples"])


def _relit(pixels: Tensor, random: Tensor) -> Tensor:
    """Darker or lighter, and sometimes grey, so that a face is not known by the colour of its skin alone."""
    grey, exposure = random[:, None, None].split(1, dim=-1)
    pixels = torch.where(grey < _GREY_SHARE, pixels.mean(-1, keepdim=True), pixels)
    return 255 * (pixels / 255) ** (0.75 + exposure.square())


def _subject_losses(logits: Tensor, batch: Batch, views: Views) -> Batch:
    subject_logits, face_logits = logits.unbind(-1)
    side = logits.shape[1]
    by_raters = importance(batch["maps"][..., COMPONENTS:].float())
    subject = _shares(views.of(torch.lerp(by_raters, batch["attention"], _ATTENTION_SHARE)[..., None], side))
    fine_faces = views.of(face_cover(batch["faces"], 3 * side)[..., None], 2 * side)
    faces = F.avg_pool2d(fine_faces[..., 0], 2)
    cells = F.binary_cross_entropy_with_logits(face_logits, faces, reduction="none").sum((1, 2))
    return {
        "subject": divergence(subject_logits, subject),
        # The root keeps a close-up from outweighing many small faces.
        "face_cells": cells / (1 + faces.sum((1, 2))).sqrt(),
        "face_places": faces.amax((1, 2)) * divergence(face_logits, _shares(faces)),
    }


def face_cover(faces: Tensor, side: int) -> Tensor:
    """How much of each cell is face, (batch, side, side), from (batch, faces, 5) labels."""
    centre = (faces[..., :2] + faces[..., 2:4]) / 2
    reach = (faces[..., 2:4] - faces[..., :2]).clamp(min=_SMALLEST_FACE) / 2
    columns, rows = (side * overlaps(centre - reach, centre + reach, side)).unbind(2)
    return ((rows * certainty(faces)[..., None]).mT @ columns).clamp(max=1)


def _shares(weights: Tensor) -> Tensor:
    return F.normalize(weights.flatten(1), p=1)
