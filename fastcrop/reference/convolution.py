"""Depthwise convolutions with an optional SiLU, in the dtype of their arguments."""

import torch.nn.functional as F
from torch import Tensor


def depthwise_conv2d(x: Tensor, weight: Tensor, bias: Tensor | None = None, silu: bool = False) -> Tensor:
    """A map of (batch, H, W, D) and filters of (D, 1, 3, 3), padded with zeros to keep its size."""
    y = F.conv2d(x.permute(0, 3, 1, 2), weight, bias, padding=1, groups=weight.shape[0]).permute(0, 2, 3, 1)
    return F.silu(y) if silu else y


def causal_conv1d(x: Tensor, weight: Tensor, bias: Tensor | None = None, silu: bool = False) -> Tensor:
    """Sequences of (batch, D, L) and filters of (D, width), whose last tap meets the current step."""
    y = F.conv1d(F.pad(x, (weight.shape[1] - 1, 0)), weight[:, None], bias, groups=weight.shape[0])
    return F.silu(y) if silu else y
