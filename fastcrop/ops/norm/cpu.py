"""The C++ norm in csrc/cpu/norm.cpp as a backend."""

import ctypes
from typing import Any

from torch import Tensor

from fastcrop.ops.autocast import dense
from fastcrop.ops.cpu_rows import count_workers, dense_floats, empty_floats
from fastcrop.ops.native import call_cpu, cpu_library, struct
from fastcrop.ops.rows import evenly_spaced_rows

cpu_library()  # a missing library makes this backend fail to load

Problem = struct(
    (ctypes.c_int64, "rows width rows_per_sample gate_pitch rms silu workers"),
    (ctypes.c_double, "eps"),
    (ctypes.c_void_p, "x residual scale weight bias gate sum y dy d_sum dx d_residual d_gate d_parameters"),
)


def _describe(x: Tensor, gate: Tensor | None, **tensors: Tensor | None) -> dict[str, Any]:
    rows = x.numel() // x.shape[-1]
    gate, pitch = (None, 0) if gate is None else evenly_spaced_rows(gate.float())
    sizes = {"rows": rows, "width": x.shape[-1], "rows_per_sample": rows // len(x), "gate_pitch": pitch}
    return {**sizes, "workers": count_workers(x), "gate": gate, **dense_floats(x=x, **tensors)}


def forward(x: Tensor, *arguments: Any) -> tuple[Tensor | None, ...]:
    residual, scale, weight, bias, gate, eps, rms, silu, merge, dtype, sum_dtype = arguments
    x = x.sum(0) if merge else x
    if dtype and sum_dtype and sum_dtype.itemsize < 4:  # the norm reads the sum as stored, as backward will
        stored: Any = forward(x, residual, scale, None, None, None, eps, rms, silu, False, None, sum_dtype)[1]
        return forward(stored, None, None, weight, bias, gate, eps, rms, silu, False, dtype, None)[0], stored
    problem = _describe(x, gate, residual=residual, scale=scale, weight=weight, bias=bias)
    y, total = (empty_floats(x) if kind else None for kind in (dtype, sum_dtype))
    call_cpu("norm_forward", Problem, **problem, eps=eps, rms=rms, silu=silu, y=y, sum=total)
    return None if y is None else dense(y, dtype), None if total is None else dense(total, sum_dtype)


def backward(x: Tensor, *arguments: Any) -> tuple[Tensor | None, ...]:
    dy, d_sum, scale, weight, bias, gate, eps, rms, silu, x_dtype, residual_dtype = arguments
    problem = _describe(x, gate, dy=dy, d_sum=d_sum, scale=scale, weight=weight, bias=bias)
    dtypes = {"dx": x_dtype, "d_residual": residual_dtype, "d_gate": None if gate is None else gate.dtype}
    grads = {name: empty_floats(x) for name, dtype in dtypes.items() if dtype}
    sums = grads["dx"].new_empty(problem["workers"], 2, x.shape[-1])
    call_cpu("norm_backward", Problem, **problem, eps=eps, rms=rms, silu=silu, **grads, d_parameters=sums)
    return sums.sum(0), *(dense(grads[name], dtype) if dtype else None for name, dtype in dtypes.items())
