"""What evaluation and cropping ask of a model, whichever kind it is."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from torch import Tensor, nn

from fastcrop.ops.checks import check_tensor
from fastcrop.training.backbones.vmamba import EncoderConfig
from fastcrop.training.crops.candidates import BoxSelector


@dataclass(frozen=True)
class CropperConfig(EncoderConfig):
    @property
    def saliency_cells(self) -> int | None:
        """The side of the saliency map that the model reads, if it reads one."""
        return None


class Proposals(NamedTuple):
    corners: Tensor  # (batch, boxes, 4), best first: left, top, right, bottom, as fractions
    scores: Tensor  # (batch, boxes), from 0 to 1
    importance: Tensor | None  # (batch, rows, columns): what a crop should keep, if the model can say


class CroppingModel(Protocol):
    @property
    def config(self) -> CropperConfig: ...

    @property
    def importance_label(self) -> str:
        """The caption of the map that places its windows."""

    def parameters(self) -> Iterator[nn.Parameter]: ...

    def propose(self, images: Tensor, size: Tensor, saliency: Tensor | None = None) -> Proposals:
        """`images` is (batch, 3, H, W), normalised; `size` is (batch, 2), the original widths and heights."""


class BoxScorer(nn.Module, ABC):
    """A cropper that can score any box, and proposes boxes by the scores of a fixed set of candidates."""

    importance_label = "What the model would keep"

    def __init__(self, selector: BoxSelector) -> None:
        super().__init__()
        self.selector = selector

    @abstractmethod
    def score(self, images: Tensor, size: Tensor, corners: Tensor) -> tuple[Tensor, Tensor]:
        """The scores of (batch, boxes, 4) corners, and each cell's share of what a crop should keep."""

    def forward(self, images: Tensor, size: Tensor) -> Proposals:
        scores, importance = self.score(images, size, self.candidates(images, size))
        corners, chances = self.selector(scores)
        return Proposals(corners, chances, importance)

    def propose(self, images: Tensor, size: Tensor, saliency: Tensor | None = None) -> Proposals:
        return self(images, size)

    def candidates(self, images: Tensor, size: Tensor) -> Tensor:
        """The boxes to score in each image, once the inputs are checked."""
        check_tensor("images", images, ("batch", 3, "H", "W"))
        if not isinstance(size, Tensor) or size.shape != (len(images), 2):
            raise ValueError(
                f"size must be a tensor of widths and heights, ({len(images)}, 2), got {size!r:.80}"
            )
        return self.selector.candidates.expand(len(images), -1, -1)
