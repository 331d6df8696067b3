"""Scoring any box from what lies inside it, along its edges and outside it."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

CUES = 17  # a cell's channels: its importance, then those that boxes are scored by
_SHARED = 8  # of the latter, these are shares of the whole picture: they say where, not how much
_BANDS = 7
_EDGE = 1 / 12  # the width of the strip along an edge: a step of GAIC's grid
_HIDDEN = 128


def cue_head(channels: int) -> nn.Module:
    return nn.Sequential(nn.Linear(channels, 64), nn.GELU(), nn.Linear(64, CUES))


def importance(cues: Tensor) -> Tensor:
    """Each cell's share of what a crop should keep: (batch, rows, columns)."""
    return shares(cues[..., :1])[..., 0]


def kept_share(weights: Tensor, corners: Tensor) -> Tensor:
    """How much of a (batch, rows, columns) map lies in each of (batch, boxes, 4) corners."""
    _, rows, columns = weights.shape
    left, top, right, bottom = corners.unbind(-1)
    return rows * columns * (overlaps(top, bottom, rows) @ weights * overlaps(left, right, columns)).sum(2)


class RegionScorer(nn.Module):
    """After GAIC's regions of interest and of discard (Zeng et al., 2019), with pooling as matrices."""

    def __init__(self, width: int = _HIDDEN) -> None:
        super().__init__()
        self.content = nn.Linear(_BANDS**2 * (CUES - 1), width)
        self.shape = shape_head(width)
        self.out = nn.Sequential(nn.GELU(), nn.Linear(width, _HIDDEN), nn.GELU(), nn.Linear(_HIDDEN, 1))

    def forward(self, cues: Tensor, corners: Tensor, size: Tensor) -> Tensor:
        """Scores, (batch, boxes), on the scale of `standardised`.

        `cues` is (batch, rows, columns, CUES), `corners` is (batch, boxes, 4) as fractions, and `size` is
        each photograph's width and height.
        """
        return self.out(self.pool(cues, corners, size))[..., 0]

    def pool(self, cues: Tensor, corners: Tensor, size: Tensor) -> Tensor:
        """What each box holds, cuts and leaves out, and its shape: (batch, boxes, width)."""
        _, rows, columns, _ = cues.shape
        shared, plain = cues[..., 1 : 1 + _SHARED], cues[..., 1 + _SHARED :]
        cells = torch.cat([shares(shared) * (rows * columns) - 1, plain], dim=-1)
        left, top, right, bottom = corners.unbind(-1)
        pooled = torch.einsum("bqih,bhwc->bqiwc", _bands(top, bottom, rows), cells)
        pooled = _bands(left, right, columns)[:, :, None] @ pooled
        return self.content(pooled.flatten(2)) + self.shape(shapes(corners, size))


def shape_head(outputs: int) -> nn.Module:
    return nn.Sequential(nn.Linear(7, _HIDDEN), nn.GELU(), nn.Linear(_HIDDEN, outputs))


def shapes(corners: Tensor, size: Tensor) -> Tensor:
    """A box's margins, area and aspect, and the photograph's aspect, each spread about 0 on GAIC."""
    low, high = corners.chunk(2, dim=-1)
    width, height = (high - low).clamp(min=1e-3).chunk(2, dim=-1)  # padding has no size
    aspect = (size[:, 0] / size[:, 1]).log().clamp(-1, 1)  # GAIC's range
    aspect = aspect.to(width.dtype)[:, None, None].expand_as(width)
    margins = torch.cat([low, 1 - high], dim=-1)
    return torch.cat(
        [
            8 * (margins - 1 / 6),
            8 * (width * height - 0.6),
            3 * (aspect + (width / height).log()),
            3 * aspect,
        ],
        dim=-1,
    )


def overlaps(low: Tensor, high: Tensor, cells: int) -> Tensor:
    """The length that each interval shares with each of an axis's cells: (..., cells)."""
    starts = torch.arange(cells, dtype=low.dtype, device=low.device) / cells
    return (high[..., None].minimum(starts + 1 / cells) - low[..., None].maximum(starts)).clamp(min=0)


def _bands(low: Tensor, high: Tensor, cells: int) -> Tensor:
    """Weights along one axis, (..., _BANDS, cells): before the box, its thirds, after it, and its edges."""
    thirds = [torch.lerp(low, high, third / 3) for third in range(4)]
    cuts = F.pad(F.pad(torch.stack(thirds, dim=-1), (1, 0)), (0, 1), value=1)
    edges = torch.stack([low, high], dim=-1)
    parts = 4 * overlaps(cuts[..., :-1], cuts[..., 1:], cells)  # a part is about a quarter of the axis
    return torch.cat([parts, overlaps(edges - _EDGE / 2, edges + _EDGE / 2, cells) / _EDGE], dim=-2)


def shares(logits: Tensor) -> Tensor:
    """A softmax over the cells of a (batch, rows, columns, channels) map."""
    return logits.flatten(1, 2).softmax(1).view_as(logits)
