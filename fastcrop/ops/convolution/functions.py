"""`depthwise_conv2d` and `causal_conv1d`, two uses of one operator."""

import torch
from torch import Tensor

from fastcrop.ops.autocast import follow_autocast
from fastcrop.ops.checks import check_tensor
from fastcrop.ops.convolution.operator import check_arguments, check_backward, gradients, operator
from fastcrop.ops.convolution.reference import plain_form
from fastcrop.ops.plain_form import has_kernel, takes_plain_form


def depthwise_conv2d(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, *, silu: bool = False, backend: str | None = None
) -> Tensor:
    """Convolve each channel of a map with its own 3x3 filter, keeping the map's size.

    Args:
        x: (batch, H, W, D), of any strides. It follows autocast.
        weight: (D, 1, 3, 3), as `nn.Conv2d` holds it.
        bias: (D,).
        silu: whether the result passes through SiLU.
        backend: "triton" or "cpu"; "reference" and "cuda" leave the work to PyTorch.

    Returns:
        (batch, H, W, D), in x's dtype.
    """
    check_tensor("x", x, ("batch", "H", "W", "D"))
    return _run(x, weight, bias, bool(silu), backend)


def causal_conv1d(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, *, silu: bool = False, backend: str | None = None
) -> Tensor:
    """Convolve each channel of some sequences with its own filter, over the current and earlier steps.

    Args:
        x: (batch, D, L), with either the steps or the channels innermost in memory. It follows autocast.
        weight: (D, width). Widths from 2 to 4 have kernels, and PyTorch runs the others.

    Returns:
        (batch, D, L), in x's dtype. The other arguments are those of `depthwise_conv2d`.
    """
    check_tensor("x", x, ("batch", "D", "L"))
    return _run(x, weight, bias, bool(silu), backend)


def causal_conv1d_backward(
    dy: Tensor,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    silu: bool = False,
    backend: str | None = None,
) -> tuple[Tensor, Tensor, Tensor | None]:
    """The gradients of `causal_conv1d`'s tensors, each in its own dtype, for a caller's own backward pass."""
    check_tensor("x", x, ("batch", "D", "L"))
    check_backward(x, dy, weight, bias, silu, backend)
    dx, d_weight, d_bias = gradients(x, dy, weight, bias, bool(silu), backend)
    return dx, d_weight.to(weight.dtype), None if bias is None else d_bias.to(bias.dtype)


def _run(x: Tensor, weight: Tensor, bias: Tensor | None, silu: bool, backend: str | None) -> Tensor:
    check_arguments(x, weight, bias, silu, backend)
    x = follow_autocast(x)
    if torch.compiler.is_compiling() and not torch.compiler.is_exporting():
        plain = not has_kernel(x)  # a compiler would call a library's convolution, and fuse nothing into it
    else:
        plain = takes_plain_form(x, backend)
    return plain_form(x, weight, bias, silu) if plain else operator(x, weight, bias, silu, backend)
