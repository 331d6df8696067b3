"""The Triton norm as a backend."""

from typing import Any

import torch
from torch import Tensor

from fastcrop.ops.rows import evenly_spaced_rows
from fastcrop.triton_kernels.norm.launch import plan


def _dense(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.contiguous()


def _gate_rows(gate: Tensor | None) -> tuple[Tensor | None, int]:
    return (None, 0) if gate is None else evenly_spaced_rows(gate)


def forward(x: Tensor, *arguments: Any) -> tuple[Tensor | None, ...]:
    residual, scale, weight, bias, gate, eps, rms, silu, merge, dtype, sum_dtype = arguments
    planes, shape = (x.shape[0], x.shape[1:]) if merge else (1, x.shape)
    if planes > 4:  # each is compiled in
        x, planes = x.sum(0), 1
    gate, pitch = _gate_rows(gate)
    y, total = (x.new_empty(shape, dtype=kind) if kind else None for kind in (dtype, sum_dtype))
    plan(shape, planes, pitch, eps, rms, silu)(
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
    launch = plan(shape, None, pitch, eps, rms, silu)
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
