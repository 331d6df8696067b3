"""Dense layers on (batch, H, W, C) maps that load the weights of their channels-first twins."""

from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from fastcrop.ops.linear import linear


class Conv2d(nn.Conv2d):
    """Both permutations are views: the convolution runs in the channels-last memory format."""

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)


class Linear(nn.Linear):
    """Also loads a weight that was stored as a 1x1 convolution."""

    def forward(self, x: Tensor) -> Tensor:
        return linear(x, self.weight, self.bias)

    def _load_from_state_dict(self, state_dict: dict[str, Tensor], prefix: str, *args: Any) -> None:
        weight = state_dict.get(prefix + "weight")
        if weight is not None and weight.shape[2:] == (1, 1):
            state_dict[prefix + "weight"] = weight.flatten(1)
        super()._load_from_state_dict(state_dict, prefix, *args)


def numbered(layers: Mapping[int, nn.Module]) -> nn.Sequential:
    """A sequence with gaps in its numbering, where VMamba's state dicts count permutations as layers."""
    return nn.Sequential(OrderedDict((str(index), layer) for index, layer in layers.items()))
