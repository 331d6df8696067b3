"""The Triton convolutions as a backend. Backward is two launches of the forward kernel, and a sum."""

import torch
from torch import Tensor

from fastcrop.ops.convolution.geometry import describe, laid_out_like
from fastcrop.triton_kernels.convolution.launch import plan


def _convolve(x: Tensor, weight: Tensor, bias: Tensor | None, y: Tensor, silu: bool, mirrored: bool) -> None:
    x, geometry = describe(x, weight)
    launch = plan(geometry, silu, False, mirrored)
    launch(x_ptr=x, weight_ptr=weight.contiguous(), bias_ptr=bias, y_ptr=y, dy_ptr=None, partials_ptr=None)


def forward(x: Tensor, weight: Tensor, bias: Tensor | None, silu: bool, y: Tensor) -> None:
    _convolve(x, weight, None if bias is None else bias.contiguous(), y, silu, mirrored=False)


def backward(x: Tensor, dy: Tensor, weight: Tensor, bias: Tensor | None, silu: bool, dx: Tensor) -> Tensor:
    (x, geometry), dy = describe(x, weight), laid_out_like(dx, dy)
    launch = plan(geometry, silu, True, False)
    dz = torch.empty_like(dx) if silu else None
    partials = x.new_empty((launch.grid[1], weight.numel() + geometry.channels), dtype=torch.float32)
    parameters = {"weight_ptr": weight.contiguous(), "bias_ptr": None if bias is None else bias.contiguous()}
    launch(x_ptr=x, **parameters, y_ptr=dz, dy_ptr=dy, partials_ptr=partials)
    _convolve(dy if dz is None else dz, weight, None, dx, silu=False, mirrored=True)
    return partials.sum(0)
