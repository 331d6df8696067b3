"""The C++ GELU in csrc/cpu/gelu.cpp as a backend."""

import ctypes
from typing import Any

from torch import Tensor

from fastcrop.ops.cpu_rows import count_workers, dense_floats, empty_floats
from fastcrop.ops.native import call_cpu, cpu_library, struct

cpu_library()  # a missing library makes this backend fail to load

Problem = struct((ctypes.c_int64, "rows width workers"), (ctypes.c_void_p, "x bias y dy dx d_bias"))


def _describe(x: Tensor, **tensors: Tensor) -> dict[str, Any]:
    sizes = {"rows": x.numel() // x.shape[-1], "width": x.shape[-1], "workers": count_workers(x)}
    return {**sizes, **dense_floats(x=x, **tensors)}


def forward(x: Tensor, bias: Tensor) -> Tensor:
    y = empty_floats(x)
    call_cpu("gelu_forward", Problem, **_describe(x, bias=bias), y=y)
    return y


def backward(x: Tensor, dy: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
    problem = _describe(x, dy=dy, bias=bias)
    dx, sums = empty_floats(x), x.new_empty(problem["workers"], x.shape[-1])
    call_cpu("gelu_backward", Problem, **problem, dx=dx, d_bias=sums)
    return dx, sums.sum(0)
