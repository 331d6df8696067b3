"""A fine map of what a crop must keep: a photograph's subject, and above all its faces."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastcrop.nn.channels_last import Conv2d
from fastcrop.training.crops.regions import shares

_WIDTH = 32
_FACE_WEIGHT = 4.0  # of a certain face, where the whole subject has 1
_LIKELY_FACE = 0.2
_SUBJECT_CORE = 0.7  # of the subject's strongest cell
_SAME_COLOUR, _OTHER_COLOUR = 0.2, 0.4  # in normalised units: about 12 and 23 levels of 255
_PLAIN_BORDER = 0.9  # the share of the outermost pixels that a backdrop covers
_FRAMED_PICTURE = 0.65  # what covers more than this is a photograph with a border, not a product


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


def grown_to_hold(corners: Tensor, logits: Tensor, images: Tensor) -> Tensor:
    """(batch, boxes, 4) corners, grown to hold the subject's core, every face, and a product on a backdrop.

    No crop that GAIC's raters scored reaches the frame, so alone they would cut whatever stands at its edge.
    """
    subject, faces = logits.unbind(-1)
    core = subject >= subject.amax((1, 2), keepdim=True) + math.log(_SUBJECT_CORE)
    heads = F.max_pool2d(faces, 3, stride=1, padding=1).sigmoid() > _LIKELY_FACE  # a cell to spare
    needed = core | heads | _on_plain_backdrop(images, *subject.shape[1:])
    (left, right), (top, bottom) = _span(needed.any(1)), _span(needed.any(2))
    low, high = (torch.stack(edges, 1)[:, None].to(corners.dtype) for edges in ((left, top), (right, bottom)))
    return torch.cat([corners[..., :2].minimum(low), corners[..., 2:].maximum(high)], dim=-1)


def _on_plain_backdrop(images: Tensor, rows: int, columns: int) -> Tensor:
    """The cells that differ from a backdrop of one colour. GAIC has no product shots to teach this."""
    border = torch.cat([images[..., 0], images[..., -1], images[..., 0, :], images[..., -1, :]], dim=2)
    backdrop = border.sort(2).values[..., border.shape[2] // 2, None]
    plain = ((border - backdrop).abs().amax(1) < _SAME_COLOUR).float().mean(1) > _PLAIN_BORDER
    differs = ((images - backdrop[..., None]).abs().amax(1) > _OTHER_COLOUR).float()
    plain &= differs.mean((1, 2)) < _FRAMED_PICTURE
    return (F.adaptive_max_pool2d(differs, (rows, columns)) > 0) & plain[:, None, None]


def _span(marked: Tensor) -> tuple[Tensor, Tensor]:
    """Where the first marked cell of each (batch, cells) row starts and the last ends, as fractions."""
    before, after = ((cells.cumsum(1) == 0).float().mean(1) for cells in (marked, marked.flip(1)))
    return before, 1 - after
