"""The Triton norm as a backend."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastcrop.ops.rows import evenly_spaced_rows
from fastcrop.triton_kernels.choice import gpu, planned, tunable
from fastcrop.triton_kernels.common import ceil_div
from fastcrop.triton_kernels.launcher import Launch
from fastcrop.triton_kernels.norm.kernels import norm_backward, norm_forward

_RESIDENT_WARPS = 16  # what a multiprocessor holds at up to 128 registers a thread


class Config(NamedTuple):
    rows: int  # in a tile
    warps: int


@tunable
def choose_config(columns: int, backward: bool) -> list[Config]:
    """Backward holds twice as much for each number, so a thread gets 8 of them instead of 16."""
    tiles = [(1024, 8), (2048, 8), (2048, 16)] if backward else [(2048, 16), (1024, 8), (4096, 16)]
    return [Config(max(1, tile // columns), min(16, max(tile, columns) // (32 * each))) for tile, each in tiles]


@planned
def _plan(shape: tuple[int, ...], planes: int | None, pitch: int, eps: float, rms: bool, silu: bool) -> Launch:
    """For forward, or without `planes` for backward."""
    rows, width = math.prod(shape[:-1]), shape[-1]
    if rows >= 2**30:
        raise NotImplementedError(f"x must have fewer than 2^30 rows, got {rows}")
    columns = 1 << (width - 1).bit_length()
    config = choose_config(columns, planes is None)
    tiles = ceil_div(rows, config.rows)
    fixed = dict(
        rows=rows,
        rows_per_sample=rows // shape[0],
        eps=eps,
        width=width,
        gate_pitch=pitch,
        RMS=rms,
        SILU=silu,
        ROWS=config.rows,
        COLUMNS=columns,
        num_warps=config.warps,
    )
    if planes is not None:
        return Launch(norm_forward, (tiles,), PLANES=planes, **fixed)
    resident = gpu().multiprocessors * max(1, _RESIDENT_WARPS // config.warps)
    return Launch(norm_backward, (min(tiles, resident),), **fixed)


def _dense(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.contiguous()


def _gate_rows(gate: Tensor | None) -> tuple[Tensor | None, int]:
    return (None, 0) if gate is None else evenly_spaced_rows(gate)


def forward(x: Tensor, *arguments: Any) -> tuple[Tensor, Tensor | None]:
    residual, scale, weight, bias, gate, eps, rms, silu, merge, dtype, sum_dtype = arguments
    planes, shape = (x.shape[0], x.shape[1:]) if merge else (1, x.shape)
    if planes > 4:  # each is compiled in
        x, planes = x.sum(0), 1
    gate, pitch = _gate_rows(gate)
    y, total = x.new_empty(shape, dtype=dtype), x.new_empty(shape, dtype=sum_dtype) if sum_dtype else None
    _plan(shape, planes, pitch, eps, rms, silu)(
        x_ptr=x.contiguous(),
        residual_ptr=_dense(residual),
        scale_ptr=_dense(scale),
        weight_ptr=_dense(weight),
        bias_ptr=_dense(bias),
        gate_ptr=gate,
        y_ptr=y,
        sum_ptr=total,
    )
    return y, total


def backward(x: Tensor, *arguments: Any) -> tuple[Tensor | None, ...]:
    dy, d_sum, scale, weight, bias, gate, eps, rms, silu, x_dtype, residual_dtype = arguments
    shape, (gate, pitch) = x.shape, _gate_rows(gate)
    launch = _plan(shape, None, pitch, eps, rms, silu)
    dx = x.new_empty(shape, dtype=x_dtype)
    d_residual = x.new_empty(shape, dtype=residual_dtype) if residual_dtype else None
    d_gate = None if gate is None else gate.new_empty(shape)
    partials = x.new_empty((launch.grid[0], 2, shape[-1]), dtype=torch.float32)
    launch(
        x_ptr=x.contiguous(),
        dy_ptr=dy.contiguous(),
        d_sum_ptr=_dense(d_sum),
        scale_ptr=_dense(scale),
        weight_ptr=_dense(weight),
        bias_ptr=_dense(bias),
        gate_ptr=gate,
        dx_ptr=dx,
        d_residual_ptr=d_residual,
        d_gate_ptr=d_gate,
        partials_ptr=partials,
    )
    return partials.sum(0), dx, d_residual, d_gate
