"""A tile holds ROWS whole rows, so each number is read once. An absent tensor is None."""

import triton
import triton.language as tl

from fastcrop.triton_kernels.activations import silu
from fastcrop.triton_kernels.common import steps


@triton.jit
def _load(pointer: tl.tensor, offsets: tl.tensor, mask: tl.tensor, absent: tl.constexpr = 0.0) -> tl.tensor:
    return absent if pointer is None else tl.load(pointer + offsets, mask, 0.0).to(tl.float32)


@triton.jit
def _mean(x: tl.tensor, width: tl.tensor) -> tl.tensor:
    return tl.sum(x, axis=1, keep_dims=True) * (1.0 / width)


@triton.jit
def _standardise(
    x: tl.tensor, in_row: tl.tensor, in_map: tl.tensor, eps: tl.tensor, width: tl.tensor, RMS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The standardised tile, which is zero outside the map, and each row's inverse deviation."""
    if not RMS:
        x = tl.where(in_row, x - _mean(x, width), 0.0)
    inverse_deviation = tl.where(in_map, tl.rsqrt(_mean(x * x, width) + eps), 0.0)
    return x * inverse_deviation, inverse_deviation


@triton.jit(do_not_specialize=["rows", "rows_per_sample"])
def norm_forward(
    x_ptr: tl.tensor,
    residual_ptr: tl.tensor,
    scale_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    gate_ptr: tl.tensor,
    y_ptr: tl.tensor,
    sum_ptr: tl.tensor,
    rows: tl.tensor,
    rows_per_sample: tl.tensor,
    eps: tl.tensor,
    width: tl.tensor,
    gate_pitch: tl.tensor,
    RMS: tl.constexpr,
    SILU: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    PLANES: tl.constexpr,
) -> None:
    row, column = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, COLUMNS)[None, :]
    in_map, in_row = row < rows, column < width
    offsets, live = row.to(tl.int64) * width + column, in_map & in_row

    x = _load(x_ptr, offsets, live)
    for plane in tl.static_range(1, PLANES):
        x += _load(x_ptr + rows.to(tl.int64) * (plane * width), offsets, live)
    gate = _load(gate_ptr, row.to(tl.int64) * gate_pitch + column, live)
    weight, bias = _load(weight_ptr, column, in_row, 1.0), _load(bias_ptr, column, in_row)
    if sum_ptr is not None:
        x = x * _load(scale_ptr, row // rows_per_sample, in_map, 1.0) + _load(residual_ptr, offsets, live)
        x = x.to(sum_ptr.dtype.element_ty)  # backward will read it as it is stored
        tl.store(sum_ptr + offsets, x, live)
    elif PLANES > 1:
        x = x.to(x_ptr.dtype.element_ty)

    if y_ptr is not None:
        y = _standardise(x.to(tl.float32), in_row, in_map, eps, width, RMS)[0] * weight + bias
        if gate_ptr is not None:
            y *= silu(gate)[0] if SILU else gate
        tl.store(y_ptr + offsets, y, live)


@triton.jit(do_not_specialize=["rows", "rows_per_sample"])
def norm_backward(
    x_ptr: tl.tensor,
    dy_ptr: tl.tensor,
    d_sum_ptr: tl.tensor,
    scale_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    gate_ptr: tl.tensor,
    dx_ptr: tl.tensor,
    d_residual_ptr: tl.tensor,
    d_gate_ptr: tl.tensor,
    partials_ptr: tl.tensor,
    rows: tl.tensor,
    rows_per_sample: tl.tensor,
    eps: tl.tensor,
    width: tl.tensor,
    gate_pitch: tl.tensor,
    RMS: tl.constexpr,
    SILU: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Programs take tiles in turn, and each writes its sums for the parameters: (programs, 2, width)."""
    program, programs, column = tl.program_id(0), tl.num_programs(0), tl.arange(0, COLUMNS)[None, :]
    in_row = column < width
    weight, bias = _load(weight_ptr, column, in_row, 1.0), _load(bias_ptr, column, in_row)
    d_weight, d_bias = tl.zeros((ROWS, COLUMNS), tl.float32), tl.zeros((ROWS, COLUMNS), tl.float32)

    for turn in steps(tl.cdiv(rows - program * ROWS, programs * ROWS)):
        row = (turn * programs + program) * ROWS + tl.arange(0, ROWS)[:, None]
        in_map = row < rows
        offsets, live = row.to(tl.int64) * width + column, in_map & in_row
        x, g = _load(x_ptr, offsets, live), _load(dy_ptr, offsets, live)
        d_sum = _load(d_sum_ptr, offsets, live)
        scale = _load(scale_ptr, row // rows_per_sample, in_map, 1.0)
        gate = _load(gate_ptr, row.to(tl.int64) * gate_pitch + column, live)

        standard, inverse_deviation = _standardise(x, in_row, in_map, eps, width, RMS)
        if gate_ptr is not None:
            d_gate = g * (standard * weight + bias)
            if SILU:
                gate, slope = silu(gate)
                d_gate *= slope
            tl.store(d_gate_ptr + offsets, d_gate, live)
            g *= gate
        d_weight += g * standard
        d_bias += g

        g *= weight
        along = standard * _mean(g * standard, width)
        if not RMS:
            along += _mean(g, width)
        g = (g - along) * inverse_deviation + d_sum
        if d_residual_ptr is not None:
            tl.store(d_residual_ptr + offsets, g, live)
        tl.store(dx_ptr + offsets, g * scale, live)

    partials_ptr += program * (2 * width) + column
    tl.store(partials_ptr, tl.sum(d_weight, axis=0, keep_dims=True), in_row)
    tl.store(partials_ptr + width, tl.sum(d_bias, axis=0, keep_dims=True), in_row)
