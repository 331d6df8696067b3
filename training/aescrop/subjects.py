"""A fine map of what a crop must keep: a photograph's subject, and above all its faces."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastcrop.nn.channels_last import Conv2d
from fastcrop.training.crops.regions import shares

_WIDTH = 32
_FACE_WEIGHT = 4.0  # of a certain face, where the whole subject has 1


class SubjectHead(nn.Module):
    """From a backbone's last two maps to two logits for each cell of the finer one: subject, and face."""

    def __init__(self, fine_channels: int, coarse_channels: int) -> None:
        super().__init__()
        self.fine = nn.Sequential(nn.LayerNorm(fine_channels), nn.Linear(fine_channels, _WIDTH))
        self.coarse = nn.Linear(coarse_channels, 4 * _WIDTH)
        self.mix = nn.Sequential(nn.GELU(), Conv2d(_WIDTH, _WIDTH, 3, padding=1), nn.GELU())
        self.out = nn.Linear(_WIDTH, 2)
        nn.init.constant_(self.out.bias, -math.log(99))  # few cells hold a face

    def forward(self, fine: Tensor, coarse: Tensor) -> Tensor:
        _, rows, columns, _ = fine.shape
        enlarged = F.pixel_shuffle(self.coarse(coarse).permute(0, 3, 1, 2), 2).permute(0, 2, 3, 1)
        return self.out(self.mix(self.fine(fine) + enlarged[:, :rows, :columns]))


def keep_map(logits: Tensor) -> Tensor:
    """Each cell's share of what a crop should keep, (batch, rows, columns), from `SubjectHead`'s logits."""
    subject, faces = shares(logits[..., :1])[..., 0], logits[..., 1].sigmoid()
    weight = _FACE_WEIGHT * faces.amax((1, 2), keepdim=True)
    return torch.lerp(subject, faces / faces.sum((1, 2), keepdim=True), weight / (1 + weight))
