"""The network: a VMamba gives each cell its cues, and a scorer rates candidate crops by them."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from fastcrop.ops.autocast import without_autocast
from fastcrop.training.backbones.vmamba import VMamba, VMambaConfig
from fastcrop.training.crops.candidates import BoxSelector
from fastcrop.training.crops.model import BoxScorer, CropperConfig
from fastcrop.training.crops.regions import RegionScorer, cue_head, importance
from fastcrop.training.crops.teacher.network import COMPONENTS
from fastcrop.training.data.boxes import mirrored

_BACKBONE = VMambaConfig(width=32, depths=(1, 2, 4), mlp_ratio=2.0, drop_path_rate=0.0, num_classes=0)


@dataclass(frozen=True)
class RankerConfig(CropperConfig):
    image_size: int = 128
    backbone: VMambaConfig = _BACKBONE


class Ranker(BoxScorer):
    architecture = "ranker"
    default_config = RankerConfig()

    def __init__(self, config: RankerConfig, *, backend: str | None = None) -> None:
        super().__init__(BoxSelector())
        self.config = config
        self.backbone = VMamba(config.backbone, backend=backend)
        self.to_cues = cue_head(config.backbone.widths[-1])
        self.to_components = nn.Linear(config.backbone.widths[-1], COMPONENTS)  # only training reads these
        self.scorer = RegionScorer().requires_grad_(False)  # the teacher's

    def score(self, images: Tensor, size: Tensor, corners: Tensor) -> tuple[Tensor, Tensor]:
        """Any boxes' scores, and the cells' importance: each a mean over the image and its mirror image."""
        cues = self.to_cues(self.backbone.forward_features(torch.cat([images, images.flip(3)])))
        with without_autocast(images.device):
            cues, corners = cues.to(corners.dtype), torch.cat([corners, mirrored(corners)])
            scores = self.scorer(cues, corners, size.repeat(2, 1))
            direct, reflected = importance(cues).chunk(2)
            return scores.unflatten(0, (2, -1)).mean(0), (direct + reflected.flip(2)) / 2
