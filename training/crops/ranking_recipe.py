"""What the teacher's and its students' recipes share: validating a model that scores any box."""

from abc import abstractmethod
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from fastcrop.training.crops.gaic_recipe import GaicRecipe
from fastcrop.training.crops.metrics import MOST_RETURNED
from fastcrop.training.evaluation.correlation import rank_correlation
from fastcrop.training.recipe import Batch, Figures, Split


class RankingRecipe(GaicRecipe):
    # On a hundred photographs Acc K/N swings by several points from one epoch to the next.
    monitor = "srcc"

    @abstractmethod
    def score(self, model: Any, batch: Batch, corners: Tensor) -> Tensor:
        """(batch, boxes) scores for (batch, boxes, 4) corners."""

    def predict(self, model: Any, batch: Batch) -> Batch:
        """The ranked "corners", and the model's scores for the crops that were "rated"."""
        candidates = model.selector.candidates.expand(len(batch["size"]), -1, -1)
        scores = self.score(model, batch, torch.cat([candidates, batch["corners"]], dim=1))
        own, rated = scores.tensor_split([candidates.shape[1]], dim=1)
        return {"corners": model.selector(own)[0][:, :MOST_RETURNED], "rated": rated}

    def figures(self, predictions: Batch, data: Split) -> Figures:
        """Adds "srcc": the rank correlation of a photograph's crops with their raters', on average."""
        pairs = zip(predictions["rated"], data.labels["scores"], strict=True)
        each = [
            rank_correlation(ours[theirs.isfinite()], theirs[theirs.isfinite()]) for ours, theirs in pairs
        ]
        return super().figures(predictions, data) | {"srcc": fmean(each)}
