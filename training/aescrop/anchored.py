"""AesCrop for little data: each query is anchored on a box, and starts from what that box holds.

The paper's learnt queries find good crops on a thousand photographs, but cannot learn to rank them.
"""

from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor, nn

from fastcrop.nn import BiasedCrossAttention
from fastcrop.ops.autocast import without_autocast
from fastcrop.training.aescrop.decoder import cell_positions, mlp, sine_code
from fastcrop.training.aescrop.network import AesCropConfig
from fastcrop.training.aescrop.subjects import SubjectHead, grown_to_hold, keep_map
from fastcrop.training.backbones.vmamba import VMamba, VMambaConfig
from fastcrop.training.crops.candidates import BoxSelector
from fastcrop.training.crops.model import BoxScorer, Proposals
from fastcrop.training.crops.regions import RegionScorer, cue_head, importance
from fastcrop.training.crops.teacher.network import COMPONENTS

ANCHORED_MODEL = AesCropConfig(
    image_size=64,
    backbone=VMambaConfig(width=32, depths=(1, 2), mlp_ratio=2.0, drop_path_rate=0.0),
    anchored=True,
    prior="learnt",
    width=128,
    heads=4,
    layers=1,
    feedforward=128,
    dropout=0.0,
)


class Encoding(NamedTuple):
    """Maps of a batch, each (batch, rows, columns, ...)."""

    features: Tensor
    cues: Tensor
    subjects: Tensor | None  # from a distilled model's `SubjectHead`
    importance: Tensor  # each cell's share of what a crop should keep


class AnchoredAesCrop(BoxScorer):
    architecture = "aescrop_anchored"
    default_config = ANCHORED_MODEL

    def __init__(self, config: AesCropConfig, *, backend: str | None = None) -> None:
        if not config.anchored:
            raise ValueError("anchored must be true for this model; aescrop is the one with learnt queries")
        # Only a distilled model's scores are sure enough to reward greed.
        super().__init__(BoxSelector(doubt=0.35, greed=0.3 if config.distilled else 0.0))
        self.config, widths = config, config.backbone.widths
        self.backbone = VMamba(config.backbone, backend=backend)
        self.to_cues = cue_head(widths[-1])
        self.to_memory = nn.Linear(widths[-1], config.width)
        self.scorer = RegionScorer(config.width)
        self.layers = nn.ModuleList(_Layer(config, backend) for _ in range(config.layers))
        self.to_subjects = None
        if config.distilled:
            self.to_subjects = SubjectHead(*widths[-2:])
            self.to_components = nn.Linear(widths[-1], COMPONENTS)  # only training reads these
            self.scorer.requires_grad_(False)  # the teacher's

    def encode(self, images: Tensor) -> Encoding:
        maps = self.backbone.feature_maps(images)
        features = self.backbone.classifier.norm(maps[-1])
        cues = self.to_cues(features).float()
        if self.to_subjects is None:
            return Encoding(features, cues, None, importance(cues))
        subjects = self.to_subjects(maps[-2], features).float()
        return Encoding(features, cues, subjects, importance(subjects))

    def decode(self, encoding: Encoding, size: Tensor, corners: Tensor) -> Tensor:
        """The (batch, boxes) scores of queries anchored on (batch, boxes, 4) corners."""
        _, rows, columns, _ = encoding.features.shape
        prior = None
        if self.config.prior == "learnt":
            prior = F.adaptive_avg_pool2d(encoding.importance.detach(), (rows, columns)).flatten(1)
        with without_autocast(corners.device):  # neighbours' scores are too close for bfloat16
            dtype = self.to_memory.weight.dtype
            code = sine_code(cell_positions(rows, columns, corners.device), self.config.width).to(dtype)
            memory = self.to_memory(encoding.features.flatten(1, 2).to(dtype)) + code
            state = self.scorer.pool(encoding.cues.to(dtype), corners, size)
            for layer in self.layers:
                state = layer(state, memory, prior)
            return self.scorer.out(state)[..., 0]

    def score(self, images: Tensor, size: Tensor, corners: Tensor) -> tuple[Tensor, Tensor]:
        encoding = self.encode(images)
        return self.decode(encoding, size, corners), encoding.importance

    def forward(self, images: Tensor, size: Tensor) -> Proposals:
        if self.to_subjects is None:
            return super().forward(images, size)
        candidates, encoding = self.candidates(images, size), self.encode(images)
        assert encoding.subjects is not None
        corners, chances = self.selector(self.decode(encoding, size, candidates))
        corners = grown_to_hold(corners, encoding.subjects, images)
        return Proposals(corners, chances, keep_map(encoding.subjects))


class _Layer(nn.Module):
    """Queries do not attend to each other, so a box's score does not depend on which others are asked for."""

    def __init__(self, config: AesCropConfig, backend: str | None) -> None:
        super().__init__()
        width = config.width
        self.cross_norm, self.feedforward_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.cross = BiasedCrossAttention(width, config.heads, dropout=config.dropout, backend=backend)
        self.feedforward = mlp(width, config.feedforward, width)
        for last in self.cross.out_proj, self.feedforward[-1]:  # a new layer changes no score
            for parameter in last.parameters():
                nn.init.zeros_(parameter)

    def forward(self, state: Tensor, memory: Tensor, prior: Tensor | None) -> Tensor:
        state = state + self.cross(self.cross_norm(state), memory, prior=prior)
        return state + self.feedforward(self.feedforward_norm(state))
