"""A tile is some columns of a map by some channels, and a strip is ROWS tiles, one under another.

A thread loads a strip's window once and holds it in registers, so the rows share their neighbours.
Programs take strips in turn, which spreads the cost of loading the filters. An absent tensor is None.
"""
# ruff: noqa: RUF005 (Triton cannot unpack into a tuple)
# mypy: disable-error-code="assignment, misc"

import triton
import triton.language as tl

from fastcrop.triton_kernels.activations import silu
from fastcrop.triton_kernels.common import steps

_SIZES = ["batch", "height", "width", "strip_count", "batch_stride", "channel_stride"]


@triton.jit
def _load_filters(weight_ptr: tl.tensor, channel: tl.tensor, live: tl.tensor, TAPS: tl.constexpr) -> tl.tuple:
    filters = ()
    for tap in tl.static_range(TAPS):
        filters = filters + (tl.load(weight_ptr + channel * TAPS + tap, live, 0.0).to(tl.float32),)
    return filters


@triton.jit
def _locate(
    index: tl.tensor,
    batch: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    CHANNELS_LAST: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tl.tuple:
    """A strip's samples, top rows and columns, and which of its columns exist."""
    lane = tl.arange(0, COLUMNS)[:, None]
    if CHANNELS_LAST:  # columns run on into the next rows and samples, so that small maps fill their tiles
        place, bands = (index * COLUMNS + lane).to(tl.uint32), tl.cdiv(height, ROWS).to(tl.uint32)
        band = place // width.to(tl.uint32)
        sample, column = band // bands, (place - band * width.to(tl.uint32)).to(tl.int32)
        top = (band - sample * bands).to(tl.int32) * ROWS
        return sample.to(tl.int64), top, column, sample.to(tl.int32) < batch
    else:
        across = tl.cdiv(width, COLUMNS)
        column = index % across * COLUMNS + lane
        return (index // across).to(tl.int64), 0, column, column < width


@triton.jit
def _load_window(
    corner_ptr: tl.tensor,
    row_stride: tl.tensor,
    column_stride: tl.tensor,
    top: tl.tensor,
    left: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    live: tl.tensor,
    ROWS: tl.constexpr,
    ACROSS: tl.constexpr,
) -> tl.tuple:
    """ROWS by ACROSS tiles from the corner at (top, left), row by row, with zeros outside the map."""
    window = ()
    for i in tl.static_range(ROWS):
        in_map = live & (top + i >= 0) & (top + i < height)
        for j in tl.static_range(ACROSS):
            inside = in_map & (left + j >= 0) & (left + j < width)
            window = window + (tl.load(corner_ptr + i * row_stride + j * column_stride, inside, 0.0),)
    return window


@triton.jit(do_not_specialize=_SIZES)
def convolve(
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    y_ptr: tl.tensor,
    dy_ptr: tl.tensor,
    partials_ptr: tl.tensor,
    batch: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    channels: tl.tensor,
    pitch: tl.tensor,
    batch_stride: tl.tensor,
    channel_stride: tl.tensor,
    strip_count: tl.tensor,
    DOWN: tl.constexpr,
    ACROSS: tl.constexpr,
    CHANNELS_LAST: tl.constexpr,
    MIRRORED: tl.constexpr,
    SILU: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    """Writes the convolution of x with filters of DOWN by ACROSS taps to y.

    Given dy, it writes there the gradient before SiLU instead, and each program writes its sums for the
    weight and the bias. The MIRRORED convolution of that gradient is x's.
    """
    TAPS: tl.constexpr = DOWN * ACROSS
    # A square filter is centred. A line of taps is causal: it ends at its pixel, or mirrored starts there.
    ABOVE: tl.constexpr = DOWN // 2 if DOWN == ACROSS else 0 if MIRRORED else DOWN - 1
    LEFT: tl.constexpr = ACROSS // 2 if DOWN == ACROSS else 0 if MIRRORED else ACROSS - 1

    program, programs = tl.program_id(1), tl.num_programs(1)
    channel = tl.program_id(0) * CHANNELS + tl.arange(0, CHANNELS)[None, :]
    is_channel = channel < channels
    filters = _load_filters(weight_ptr, channel, is_channel, TAPS)
    bias = 0.0 if bias_ptr is None else tl.load(bias_ptr + channel, is_channel, 0.0).to(tl.float32)
    d_filters = ()
    for _ in tl.static_range(TAPS):
        d_filters = d_filters + (tl.zeros((COLUMNS, CHANNELS), tl.float32),)
    d_bias = tl.zeros((COLUMNS, CHANNELS), tl.float32)

    for turn in steps(tl.cdiv(strip_count - program, programs)):
        index = turn * programs + program
        sample, top, column, is_column = _locate(index, batch, height, width, CHANNELS_LAST, ROWS, COLUMNS)
        live, line = is_column & is_channel, width.to(tl.int64)
        if CHANNELS_LAST:
            pixel = (sample * height + top) * width + column
            corner_ptr, step = x_ptr + (pixel - ABOVE * line - LEFT) * pitch + channel, pitch
            offsets = pixel * channels + channel
        else:
            corner_ptr = x_ptr + sample * batch_stride + channel.to(tl.int64) * channel_stride + column - LEFT
            offsets, step = (sample * channels + channel) * width + column, 1
        window = _load_window(
            corner_ptr,
            line * pitch,
            step,
            top - ABOVE,
            column - LEFT,
            height,
            width,
            live,
            ROWS + DOWN - 1,
            ACROSS,
        )
        if dy_ptr is not None:
            dy = _load_window(dy_ptr + offsets, line * channels, 0, top, column, height, width, live, ROWS, 1)

        for i in tl.static_range(ROWS):
            y = tl.zeros((COLUMNS, CHANNELS), tl.float32) + bias
            for tap in tl.static_range(TAPS):
                y += window[i * ACROSS + tap].to(tl.float32) * filters[TAPS - 1 - tap if MIRRORED else tap]
            if dy_ptr is not None:
                y = dy[i].to(tl.float32) * silu(y)[1] if SILU else dy[i].to(tl.float32)
                d_filters = _add_products(d_filters, y, window, i * ACROSS, TAPS)
                d_bias += y
            elif SILU:
                y = silu(y)[0]
            if y_ptr is not None:
                tl.store(y_ptr + offsets + i * line * channels, y, live & (top + i < height))

    if dy_ptr is not None:
        partials_ptr += program.to(tl.int64) * channels * (TAPS + 1)
        for tap in tl.static_range(TAPS):
            tl.store(
                partials_ptr + channel * TAPS + tap, tl.sum(d_filters[tap], 0, keep_dims=True), is_channel
            )
        tl.store(partials_ptr + channels * TAPS + channel, tl.sum(d_bias, 0, keep_dims=True), is_channel)


@triton.jit
def _add_products(
    sums: tl.tuple, factor: tl.tensor, window: tl.tuple, FIRST: tl.constexpr, TAPS: tl.constexpr
) -> tl.tuple:
    updated = ()
    for tap in tl.static_range(TAPS):
        updated = updated + (sums[tap] + factor * window[FIRST + tap].to(tl.float32),)
    return updated
