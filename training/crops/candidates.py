"""From the scores of candidate crops to ranked boxes."""

from itertools import product

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastcrop.ops.autocast import without_autocast
from fastcrop.training.crops.metrics import HIT_IOU, TOP_RATED
from fastcrop.training.data.boxes import iou

_ROUNDING = 0.002  # of an IoU, since a crop's edges are whole pixels


class BoxSelector(nn.Module):
    """Ranks boxes by their chance of coinciding with one of the five best `candidates`.

    Neighbouring candidates score alike, so a box between several good ones is safer than any one of them.

    Args:
        doubt: How far a standardised score may be wrong.
        greed: Above 0, a box also loses by how far its nearest candidate scores below the best. That gives
            better crops, and a lower Acc K/N.
    """

    candidates: Tensor
    boxes: Tensor
    coinciding: Tensor
    nearest: Tensor

    def __init__(self, doubt: float = 0.2, greed: float = 0.0) -> None:
        super().__init__()
        self.doubt, self.greed = doubt, greed
        candidates, boxes = grid_boxes(steps_per_cell=1), grid_boxes(steps_per_cell=2)
        overlaps = iou(candidates[:, None], boxes)
        coinciding = (overlaps >= HIT_IOU + _ROUNDING).to(boxes.dtype)
        tables = {"candidates": candidates, "boxes": boxes, "coinciding": coinciding}
        for name, tensor in (tables | {"nearest": overlaps.argmax(0)}).items():
            self.register_buffer(name, tensor, persistent=False)

    def forward(self, scores: Tensor) -> tuple[Tensor, Tensor]:
        """(batch, candidates) scores give corners, (batch, boxes, 4), and their chances, best first."""
        best = scores.topk(TOP_RATED[0] + 1).values
        with without_autocast(scores.device):
            log_misses = (
                F.logsigmoid((best[:, -2:].mean(1, keepdim=True) - scores) / self.doubt) @ self.coinciding
            )
        shortfalls = self.greed * (best[:, :1] - scores)[:, self.nearest]
        # As logarithms, chances that are all but certain still differ.
        logs, order = ((-log_misses.exp()).log1p() - shortfalls).sort(dim=1, descending=True, stable=True)
        return self.boxes[order], logs.exp()


def grid_boxes(steps_per_cell: int) -> Tensor:
    """The corners of GAIC's 90 candidates on its 12x12 grid; with more steps, of those between them too."""
    margins = [step / steps_per_cell for step in range(3 * steps_per_cell + 1)]
    boxes = [
        (left, top, 11 - right, 11 - bottom)
        for top, left, bottom, right in product(margins, repeat=4)
        if (11 - left - right) * (11 - top - bottom) >= 72
    ]
    return (torch.tensor(boxes, device="cpu") + 0.5) / 12
