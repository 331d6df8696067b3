"""A residual sum, a norm over the last dimension and a gate, in the dtype of their arguments."""

import torch
import torch.nn.functional as F
from torch import Tensor


def residual_sum(x: Tensor, residual: Tensor | None = None, scale: Tensor | None = None) -> Tensor:
    """residual + scale x, with one scale for each sample."""
    if scale is None:
        return x if residual is None else residual + x
    scale = scale.view(-1, *[1] * (x.dim() - 1))
    return x * scale if residual is None else torch.addcmul(residual, x, scale)


def norm(
    x: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    gate: Tensor | None = None,
    eps: float = 1e-5,
    rms: bool = False,
    silu: bool = True,
) -> Tensor:
    """LayerNorm or RMSNorm, times the gate or its SiLU."""
    if rms:
        y = F.rms_norm(x, x.shape[-1:], weight, eps)
        y = y if bias is None else y + bias
    else:
        y = F.layer_norm(x, x.shape[-1:], weight, bias, eps)
    return y if gate is None else y * (F.silu(gate) if silu else gate)
