"""The scorer, and its answer for one photograph."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from PIL import Image
from torch import Tensor

from fastcrop.training.backbones.resnet import fold_batch_norms
from fastcrop.training.inference.pipeline import Failure, predict_one, predict_photos
from fastcrop.training.inference.score_preview import draw_preview
from fastcrop.training.photos import Source, read_photo
from fastcrop.training.photos.finding import find_photos
from fastcrop.training.runtime.devices import choose_device
from fastcrop.training.sampnet.checkpoint import load_sampnet
from fastcrop.training.sampnet.inputs import assess, read_inputs
from fastcrop.training.sampnet.network import ATTRIBUTES, LEVELS, mean_score


@dataclass(frozen=True)
class Score:
    """`attributes` and `patterns` are empty for a model that was trained without them."""

    score: float  # from 1 to 5; higher is better composed
    distribution: list[float]  # the share of raters who would give each score, from 1 to 5
    attributes: dict[str, float]  # from about -1, it harms the photograph, to 1, it helps
    patterns: dict[str, float]  # weights that add up to 1

    @property
    def dominant_pattern(self) -> str | None:
        return max(self.patterns, key=self.patterns.__getitem__, default=None)

    def preview(self, photo: Source) -> Image.Image:
        """The photograph that was scored, with the dominant pattern, beside the same over its saliency."""
        return draw_preview(read_photo(photo), self.score, self.dominant_pattern, self.patterns)


class Scorer:
    """Scores the composition of photographs. Without `weights`, the authors' are fetched once.

    >>> Scorer("samp_net.pth")("photo.jpg").score
    """

    def __init__(
        self, weights: str | Path | None = None, *, device: str | None = None, batch_size: int = 16
    ) -> None:
        self.device, self.batch_size = choose_device(device), batch_size
        self.model = load_sampnet(weights).to(self.device)
        fold_batch_norms(self.model.backbone)

    def __call__(self, photo: Source) -> Score:
        """The score of one file, its bytes or a PIL image."""
        return predict_one(photo, self.map, "Scorer.map")

    def map(
        self, photos: Source | Iterable[Source], *, recursive: bool = False
    ) -> Iterator[tuple[Source, Score | Failure]]:
        """Each photograph of these files, folders and images, in order, with its score or its error."""
        prepare = partial(read_inputs, config=self.model.config)
        return predict_photos(
            find_photos(photos, recursive=recursive), prepare, self._predict, self.batch_size
        )

    @torch.inference_mode()
    def _predict(self, inputs: list[dict[str, Tensor]]) -> list[Score]:
        batch = {name: torch.stack([row[name] for row in inputs]).to(self.device) for name in inputs[0]}
        logits, attributes, distribution = answer = assess(self.model, batch)
        if not all(part.isfinite().all() for part in answer if part is not None):
            raise ValueError("the model's scores are not finite: its weights are damaged")

        def named(names: Sequence[str], rows: Tensor | None) -> list[dict[str, float]]:
            if rows is None:
                return [{} for _ in inputs]
            return [dict(zip(names, row, strict=True)) for row in rows.tolist()]

        columns = (
            mean_score(distribution).clamp(1, LEVELS).tolist(),  # the shares' sum is 1 only to rounding
            distribution.tolist(),
            named(ATTRIBUTES, attributes),
            named(self.model.config.patterns, None if logits is None else logits.softmax(1)),
        )
        return [Score(*row) for row in zip(*columns, strict=True)]
