"""From a feature map and a saliency map to one vector. Attribute names are those of the authors' files."""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastcrop.training.sampnet.patterns import FEATURE_SIDE, PATTERNS, SALIENCY_SIDE


def pool_saliency(saliency: Tensor) -> Tensor:
    """(..., 1, 224, 224) maps become the 56x56 ones that the network reads."""
    for _ in range(2):
        saliency = F.max_pool2d(saliency, 3, stride=2, padding=1)
    return saliency


class PatternPooling(nn.Module):
    """One matrix product gives every cell's features, and one gather its saliency values."""

    regions: Tensor
    windows: Tensor

    def __init__(
        self, names: Sequence[str], channels: int, outputs: int, *, saliency: bool, dropout: float
    ) -> None:
        super().__init__()
        patterns = [PATTERNS[name] for name in names]
        self.cells = [len(pattern.regions) for pattern in patterns]
        self.values = [pattern.windows[..., 0].size for pattern in patterns]
        regions = np.concatenate([pattern.regions for pattern in patterns]).reshape(-1, FEATURE_SIDE**2)
        # A weight is (outputs, channels, grid), so within a pattern the cell varies fastest.
        tables = [pattern.windows.T.reshape(pattern.windows.shape[-1], -1) for pattern in patterns]
        # Repeating a window's pixels, to the size of the largest, leaves its maximum as it is.
        pixels = np.arange(max(map(len, tables)))
        windows = np.concatenate([table[pixels % len(table)] for table in tables], axis=1)
        self.register_buffer("regions", torch.tensor(regions.T), persistent=False)
        self.register_buffer("windows", torch.tensor(windows), persistent=False)
        self.conv_list = nn.ModuleList(
            nn.Sequential(_WholeGrid(channels + saliency * p.windows.shape[1], outputs, p.grid, bias=False))
            for p in patterns
        )
        self.dropout = nn.Dropout(dropout)

    def forward(self, features: Tensor, saliency: Tensor | None) -> Tensor:
        """Each pattern's vector, (batch, patterns, outputs), from a (batch, channels, h, w) map."""
        if features.shape[2:] != (FEATURE_SIDE, FEATURE_SIDE):
            features = F.interpolate(features, FEATURE_SIDE, mode="area")
        cells = self.dropout(features.flatten(2) @ self.regions.to(features.dtype) / self.regions.sum(0))
        inputs = [part.flatten(1) for part in cells.split(self.cells, dim=2)]
        if saliency is not None:
            values = saliency.flatten(1)[:, self.windows].amax(1).to(cells.dtype).split(self.values, dim=1)
            inputs = [torch.cat(pair, dim=1) for pair in zip(inputs, values, strict=True)]
        vectors = [layer(x) for layer, x in zip(self.conv_list, inputs, strict=True)]
        return self.dropout(torch.stack(vectors, dim=1).relu())


class _WholeGrid(nn.Conv2d):
    """A convolution as large as its input is a matrix product, on the weight as it is stored."""

    def forward(self, flat: Tensor) -> Tensor:
        return F.linear(flat, self.weight.flatten(1))


class GlobalPooling(nn.Module):
    """Saliency without patterns: the whole map beside the averaged features."""

    def __init__(self, channels: int, outputs: int, dropout: float) -> None:
        super().__init__()
        layer = nn.Linear(channels + SALIENCY_SIDE**2, outputs, bias=False)
        self.feature_layer = nn.Sequential(layer, nn.Dropout(dropout))

    def forward(self, averaged: Tensor, saliency: Tensor) -> Tensor:
        return self.feature_layer(torch.cat([averaged, saliency.flatten(1)], dim=1))
