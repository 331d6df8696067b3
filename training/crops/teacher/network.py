"""The teacher: a small head on frozen encoders. A thousand photographs are enough to train that."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from fastcrop.training.crops.candidates import BoxSelector
from fastcrop.training.crops.regions import RegionScorer, cue_head, importance, kept_share, shape_head, shapes

CHANNELS = {"dinov2": 384, "resnet": 128 + 256 + 512}
_PER_ENCODER = 64
COMPONENTS = _PER_ENCODER * len(CHANNELS)


@dataclass(frozen=True)
class TeacherConfig:
    noise: float = 0.6  # in training, the deviation of a random gain on each of a photograph's components

    def __post_init__(self) -> None:
        if not 0 <= self.noise < math.inf:
            raise ValueError(f"noise must be finite and at least 0, got {self.noise}")


class Teacher(nn.Module):
    architecture = "teacher"
    default_config = TeacherConfig()

    def __init__(self, config: TeacherConfig, *, backend: str | None = None) -> None:
        super().__init__()
        self.config = config
        projections = {name: nn.Linear(channels, _PER_ENCODER) for name, channels in CHANNELS.items()}
        self.projections = nn.ModuleDict(projections).requires_grad_(False)
        self.to_cues = cue_head(COMPONENTS)
        self.scorer = RegionScorer()
        self.kept_gain, self.kept_shape = nn.Parameter(torch.tensor(5.0)), shape_head(1)
        self.selector = BoxSelector()

    @torch.no_grad()
    def fit_projections(self, maps: Mapping[str, Tensor]) -> None:
        """Keep each encoder's principal components, at a mean variance of 1."""
        for name, projection in self.projections.items():
            cells = maps[name].flatten(0, 2).float()
            variances, axes = torch.linalg.eigh(torch.cov(cells.T))
            weight = axes[:, -_PER_ENCODER:].T / variances[-_PER_ENCODER:].mean().clamp(min=1e-12).sqrt()
            projection.load_state_dict({"weight": weight, "bias": -weight @ cells.mean(0)})

    def components(self, maps: Mapping[str, Tensor]) -> Tensor:
        """(batch, rows, columns, COMPONENTS), from the encoders' maps."""
        return torch.cat([project(maps[name].float()) for name, project in self.projections.items()], dim=-1)

    def score_by_importance(self, cues: Tensor, corners: Tensor, size: Tensor) -> Tensor:
        """A cruder score, from the share of the importance that a box keeps. Fitting it shapes that map."""
        kept = kept_share(importance(cues), corners)
        return self.kept_gain * (kept - 0.8) + self.kept_shape(shapes(corners, size))[..., 0]
