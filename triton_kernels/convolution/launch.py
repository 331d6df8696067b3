"""The Triton convolutions as a backend. Backward is two launches of the forward kernel, and a sum."""

from typing import NamedTuple

import torch
from torch import Tensor

from fastcrop.ops.convolution.geometry import Geometry, describe, laid_out_like
from fastcrop.triton_kernels.choice import gpu, planned, tunable
from fastcrop.triton_kernels.common import ceil_div
from fastcrop.triton_kernels.convolution.kernels import convolve
from fastcrop.triton_kernels.launcher import Launch


class Config(NamedTuple):
    rows: int  # of a strip
    columns: int
    channels: int
    warps: int
    programs: int  # for each multiprocessor


@tunable
def choose_config(channels_last: bool, square: bool, backward: bool) -> list[Config]:
    """A thread holds each tap of its channels, and in backward a sum for each, so it has few channels."""
    if not channels_last:
        return [Config(1, 128, 8, 4, 8), Config(1, 64, 16, 4, 8)]
    if not square:
        return [Config(8, 8, 64, 4, 4), Config(4, 8, 64, 4, 8)]
    if backward:
        return [Config(4, 8, 32, 4, 4), Config(2, 16, 32, 4, 3), Config(8, 8, 32, 4, 3)]
    return [Config(4, 16, 32, 4, 4), Config(8, 8, 32, 4, 4), Config(2, 16, 32, 4, 4)]


@planned
def _plan(geometry: Geometry, silu: bool, backward: bool, mirrored: bool) -> Launch:
    batch, height, width, channels, down, across, channels_last, *strides = geometry
    config = choose_config(channels_last, down == across, backward)
    if channels_last:
        strips = ceil_div(batch * ceil_div(height, config.rows) * width, config.columns)
    else:
        strips = batch * ceil_div(width, config.columns)
    if max(strips * config.columns, height) >= 2**30 or channels >= 2**26:
        raise NotImplementedError(f"x is too large for 32-bit coordinates: {geometry}")
    blocks = ceil_div(channels, config.channels)
    programs = min(strips, max(1, gpu().multiprocessors * config.programs // blocks))
    return Launch(
        convolve,
        (blocks, programs),
        batch=batch,
        height=height,
        width=width,
        channels=channels,
        **dict(zip(("pitch", "batch_stride", "channel_stride"), strides, strict=True)),
        strip_count=strips,
        DOWN=down,
        ACROSS=across,
        CHANNELS_LAST=channels_last,
        MIRRORED=mirrored,
        SILU=silu,
        ROWS=config.rows,
        COLUMNS=config.columns,
        CHANNELS=config.channels,
        num_warps=config.warps,
    )


def _convolve(x: Tensor, weight: Tensor, bias: Tensor | None, y: Tensor, silu: bool, mirrored: bool) -> None:
    x, geometry = describe(x, weight)
    launch = _plan(geometry, silu, False, mirrored)
    launch(x_ptr=x, weight_ptr=weight.contiguous(), bias_ptr=bias, y_ptr=y, dy_ptr=None, partials_ptr=None)


def forward(x: Tensor, weight: Tensor, bias: Tensor | None, silu: bool, y: Tensor) -> None:
    _convolve(x, weight, None if bias is None else bias.contiguous(), y, silu, mirrored=False)


def backward(x: Tensor, dy: Tensor, weight: Tensor, bias: Tensor | None, silu: bool, dx: Tensor) -> Tensor:
    (x, geometry), dy = describe(x, weight), laid_out_like(dx, dy)
    launch = _plan(geometry, silu, True, False)
    dz = torch.empty_like(dx) if silu else None
    partials = x.new_empty((launch.grid[1], weight.numel() + geometry.channels), dtype=torch.float32)
    parameters = {"weight_ptr": weight.contiguous(), "bias_ptr": None if bias is None else bias.contiguous()}
    launch(x_ptr=x, **parameters, y_ptr=dz, dy_ptr=dy, partials_ptr=partials)
    _convolve(dy if dz is None else dz, weight, None, dx, silu=False, mirrored=True)
    return partials.sum(0)
