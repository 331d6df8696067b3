"""The convolutions in plain PyTorch. Autograd is off inside an operator, so backward is written out."""

import torch
from torch import Tensor

from fastcrop.ops.plain_form import widened
from fastcrop.reference.convolution import causal_conv1d, depthwise_conv2d


def plain_form(x: Tensor, weight: Tensor, bias: Tensor | None, silu: bool) -> Tensor:
    convolve = depthwise_conv2d if x.dim() == 4 else causal_conv1d
    return convolve(x, weight.to(x.dtype), None if bias is None else bias.to(x.dtype), silu)


def forward(x: Tensor, weight: Tensor, bias: Tensor | None, silu: bool, y: Tensor) -> None:
    y.copy_(plain_form(x, weight, bias, silu))


def backward(x: Tensor, dy: Tensor, weight: Tensor, bias: Tensor | None, silu: bool, dx: Tensor) -> Tensor:
    x, g, weight, bias = widened(x, dy, weight, bias)
    if silu:
        g = torch.ops.aten.silu_backward(g, plain_form(x, weight, bias, False))
    if x.dim() == 4:
        x, g, dx = (tensor.permute(0, 3, 1, 2) for tensor in (x, g, dx))
        padding = [1, 1]
    else:  # padded at both ends, the output has steps past the sequence's last, with no gradient
        padding = [weight.shape[1] - 1]
        g, weight = torch.nn.functional.pad(g, (0, *padding)), weight[:, None]
    channels, ones, zeros = len(weight), [1] * len(padding), [0] * len(padding)
    d_input, d_weight, d_bias = torch.ops.aten.convolution_backward(
        g, x, weight, [channels], ones, padding, ones, False, zeros, channels, [True] * 3
    )
    dx.copy_(d_input)
    return torch.cat([d_weight.flatten(), d_bias])
