"""The network: a VMamba gives each cell its cues, and a scorer rates candidate crops by them."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn

from fastcrop.ops.autocast import without_autocast
from fastcrop.ops.checks import check_tensor
from fastcrop.training.backbones.vmamba import EncoderConfig, VMamba, VMambaConfig
from fastcrop.training.crops.answers import Answers
from fastcrop.training.crops.regions import RegionScorer, cue_head, importance
from fastcrop.training.data.boxes import mirrored
from fastcrop.training.ranker.teacher import COMPONENTS

_BACKBONE = VMambaConfig(width=32, depths=(1, 2, 4), mlp_ratio=2.0, drop_path_rate=0.0, num_classes=0)


@dataclass(frozen=True)
class RankerConfig(EncoderConfig):
    """The defaults are the starter's."""

    image_size: int = 128
    backbone: VMambaConfig = _BACKBONE


class Ranking(NamedTuple):
    corners: Tensor  # (batch, boxes, 4), best first: left, top, right, bottom, as fractions
    scores: Tensor  # (batch, boxes): the chance that a box is one of the photograph's five best crops
    importance: Tensor  # (batch, rows, columns): each cell's share of what a crop should keep


class Ranker(nn.Module):
    architecture = "ranker"
    default_config = RankerConfig()

    def __init__(self, config: RankerConfig, *, backend: str | None = None) -> None:
        super().__init__()
        self.config = config
        self.backbone = VMamba(config.backbone, backend=backend)
        self.to_cues = cue_head(config.backbone.widths[-1])
        self.to_components = nn.Linear(config.backbone.widths[-1], COMPONENTS)  # only training reads these
        self.scorer = RegionScorer().requires_grad_(False)  # the teacher's
        self.answers = Answers()

    def forward(self, images: Tensor, size: Tensor) -> Ranking:
        """`images` is (batch, 3, H, W), normalised; `size` is (batch, 2), the original widths and heights."""
        scores, weights = self.score(images, size, self.answers.candidates.expand(len(images), -1, -1))
        corners, chances = self.answers(scores)
        return Ranking(corners, chances, weights)

    def score(self, images: Tensor, size: Tensor, corners: Tensor) -> tuple[Tensor, Tensor]:
        """Any boxes' scores, and the cells' importance: each a mean over the image and its mirror image."""
        check_tensor("images", images, ("batch", 3, "H", "W"))
        if not isinstance(size, Tensor) or size.shape != (len(images), 2):
            raise ValueError(
                f"size must be a tensor of widths and heights, ({len(images)}, 2), got {size!r:.80}"
            )
        cues = self.to_cues(self.backbone.forward_features(torch.cat([images, images.flip(3)])))
        with without_autocast(images.device):
            cues, corners = cues.to(corners.dtype), torch.cat([corners, mirrored(corners)])
            scores = self.scorer(cues, corners, size.repeat(2, 1))
            direct, reflected = importance(cues).chunk(2)
            return scores.unflatten(0, (2, -1)).mean(0), (direct + reflected.flip(2)) / 2
