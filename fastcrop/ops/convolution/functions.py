"""`depthwise_conv2d` and `causal_conv1d`."""

import torch
from torch import Tensor

from fastcrop.ops.autocast import follow_autocast
from fastcrop.ops.checks import check_tensor
from fastcrop.reference import convolution as reference


def depthwise_conv2d(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, *, silu: bool = False, backend: str | None = None
) -> Tensor:
    """Convolve each channel of a (batch, H, W, D) map with its own 3x3 filter."""
    check_tensor("x", x, ("batch", "H", "W", "D"))
    check_tensor("weight", weight, (x.shape[3], 1, 3, 3), device=x.device)
    x = follow_autocast(x)
    return reference.depthwise_conv2d(x, weight.to(x.dtype), None if bias is None else bias.to(x.dtype), silu)


def causal_conv1d(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, *, silu: bool = False, backend: str | None = None
) -> Tensor:
    """Convolve each channel of (batch, D, L) sequences with its own causal filter."""
    check_tensor("x", x, ("batch", "D", "L"))
    check_tensor("weight", weight, (x.shape[1], "width"), device=x.device)
    x = follow_autocast(x)
    return reference.causal_conv1d(x, weight.to(x.dtype), None if bias is None else bias.to(x.dtype), silu)


def causal_conv1d_backward(
    dy: Tensor,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    silu: bool = False,
    backend: str | None = None,
) -> tuple[Tensor, Tensor, Tensor | None]:
    """The gradients of x, the weight and the bias, without autograd."""
    with torch.enable_grad():
        inputs = [t.detach().requires_grad_() for t in (x, weight, bias) if t is not None]
        y = causal_conv1d(*inputs, silu=silu, backend=backend)
        dx, d_weight, *d_bias = torch.autograd.grad(y, inputs, dy)
    return dx, d_weight, d_bias[0] if d_bias else None
