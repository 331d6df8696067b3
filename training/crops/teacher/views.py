"""New pictures from old: the same random view of a photograph and of the teacher's maps of it."""

from typing import NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from fastcrop.training.data.boxes import mirrored

VIEW_DRAWS = 12
_WHOLE_SHARE = 0.15
_PATCHED_SHARE = 0.5


class Views(NamedTuple):
    """Lengths are fractions of half the picture, along x and y."""

    whole: Tensor  # (batch,): the photograph as it is, so that its raters' scores apply
    flipped: Tensor  # (batch,)
    scale: Tensor  # (batch, 2)
    shift: Tensor
    patch_centre: Tensor  # of a rectangle that shows the batch's previous view in this one's place
    patch_reach: Tensor

    @classmethod
    def draw(cls, random: Tensor, zooms: tuple[float, float] = (0.45, 1.25), stretch: float = 0.2) -> Self:
        """From (batch, VIEW_DRAWS) numbers, uniform in [0, 1).

        A view's side is within `zooms` of the photograph's, less up to `stretch` along each axis.
        """
        whole, flipped, patched, zoom, squeeze, shift, centre, reach = random.split([1] * 4 + [2] * 4, dim=1)
        whole = whole < _WHOLE_SHARE
        side = zooms[0] + (zooms[1] - zooms[0]) * zoom
        scale = torch.where(whole, 1, side * (1 - stretch + stretch * squeeze))
        # Past the photograph's border lies its reflection: that takes subjects to a view's edges.
        shift = ((1 - scale).clamp(min=0) + 0.3) * (2 * shift - 1) * ~whole
        reach = (0.3 + 0.4 * reach) * ((patched < _PATCHED_SHARE) & ~whole)
        return cls(whole[:, 0], flipped[:, 0] < 0.5, scale, shift, (1 - reach) * (2 * centre - 1), reach)

    def flip(self, corners: Tensor) -> Tensor:
        """(batch, boxes, 4) corners, mirrored where the view is."""
        return torch.where(self.flipped[:, None, None], mirrored(corners), corners)

    def of(self, maps: Tensor, side: int) -> Tensor:
        """(batch, H, W, channels) of any resolution becomes (batch, side, side, channels)."""
        axis = (2 * torch.arange(side, device=maps.device) + 1) / side - 1
        x, y = (axis * self.scale[..., None] + self.shift[..., None]).unbind(1)
        x = torch.where(self.flipped[:, None], -x, x)
        grid = torch.stack(torch.broadcast_tensors(x[:, None], y[:, :, None]), dim=-1)
        seen = F.grid_sample(maps.permute(0, 3, 1, 2).float(), grid, "bilinear", "reflection", False)
        columns, rows = ((axis - self.patch_centre[..., None]).abs() < self.patch_reach[..., None]).unbind(1)
        patch = rows[:, None, :, None] & columns[:, None, None]
        return torch.where(patch, seen.roll(1, 0), seen).permute(0, 2, 3, 1).contiguous()
