"""Tiles and grids for the convolutions' kernel."""

from typing import NamedTuple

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
        return [Config(1, 256, 4, 4, 4 if backward else 8), Config(1, 128, 8, 4, 3 if backward else 6)]
    if not square:
        return [Config(8, 8, 64, 4, 4), Config(4, 8, 64, 4, 8)]
    if backward:
        return [Config(4, 8, 32, 4, 5), Config(2, 16, 32, 4, 3), Config(8, 8, 32, 4, 3)]
    return [Config(4, 16, 32, 4, 4), Config(8, 8, 32, 4, 4), Config(2, 16, 32, 4, 4)]


@planned
def plan(geometry: tuple[int, ...], silu: bool, backward: bool, mirrored: bool) -> Launch:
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
