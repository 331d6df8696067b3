"""The C++ convolutions in csrc/cpu/convolution.cpp as a backend."""

import ctypes
from typing import Any

import torch
from torch import Tensor

from fastcrop.ops.convolution.geometry import Geometry, describe, laid_out_like
from fastcrop.ops.cpu_rows import count_workers, dense_floats
from fastcrop.ops.native import call_cpu, cpu_library, struct

cpu_library()  # a missing library makes this backend fail to load

Problem = struct(
    (ctypes.c_int64, " ".join([*Geometry._fields, "silu", "workers"])),
    (ctypes.c_void_p, "x weight bias y dy dz dx d_parameters"),
)


def _describe(x: Tensor, weight: Tensor, bias: Tensor | None, silu: bool, result: Tensor) -> dict[str, Any]:
    """The fields that both passes need. `result` is dense and fp32."""
    x, geometry = describe(x if x.dtype == torch.float32 else torch.empty_like(result).copy_(x), weight)
    parameters = dense_floats(weight=weight, bias=bias)
    return {**geometry._asdict(), "silu": silu, "workers": count_workers(x), "x": x, **parameters}


def _in_float32(result: Tensor) -> Tensor:
    return result if result.dtype == torch.float32 else torch.empty_like(result, dtype=torch.float32)


def forward(x: Tensor, weight: Tensor, bias: Tensor | None, silu: bool, y: Tensor) -> None:
    wide = _in_float32(y)
    call_cpu("depthwise_convolution", Problem, **_describe(x, weight, bias, silu, wide), y=wide)
    y.copy_(wide)


def backward(x: Tensor, dy: Tensor, weight: Tensor, bias: Tensor | None, silu: bool, dx: Tensor) -> Tensor:
    wide = _in_float32(dx)
    problem = _describe(x, weight, bias, silu, wide)
    sums = wide.new_zeros(problem["workers"], weight.numel() + len(weight))
    dz = torch.empty_like(wide) if silu and problem["channels_last"] else None
    maps = {"dy": laid_out_like(wide, dy).float(), "dz": dz, "dx": wide}
    call_cpu("depthwise_convolution", Problem, **problem, **maps, d_parameters=sums)
    dx.copy_(wide)
    return sums.sum(0)
