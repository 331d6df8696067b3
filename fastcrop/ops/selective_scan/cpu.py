"""The C++ scan in csrc/cpu/selective_scan.cpp as a backend. It computes in fp32 whatever the dtype."""

from ctypes import c_int64, c_void_p
from typing import Any

import torch
from torch import Tensor

from fastcrop.ops.cpu_threads import share_out
from fastcrop.ops.native import call_cpu, cpu_library, struct
from fastcrop.ops.selective_scan.arguments import Scan, sum_gradients

cpu_library()  # a missing library makes this backend fail to load

_SIZES = "batch dim length states groups softplus parts workers"
_STRIDED = ("u", "delta", "B", "C", "z", "y", "dy", "du", "d_delta", "dz")

Strided = struct((c_void_p, "data"), (c_int64 * 3, "strides"))
Problem = struct(
    (c_int64, _SIZES),
    (Strided, " ".join(_STRIDED)),
    (c_void_p, "A D delta_bias last_state checkpoints d_last_state d_coefficients d_parameters"),
)


def _sizes(scan: Scan, softplus: bool) -> dict[str, int]:
    (batch, groups, states, length), dim = scan.B.shape, len(scan.A)
    parts, workers = share_out(batch * groups, dim // groups)
    return dict(
        zip(_SIZES.split(), (batch, dim, length, states, groups, softplus, parts, workers), strict=True)
    )


def _in_fp32(tensor: Tensor) -> Tensor:
    """A plain cast may move L away from the innermost place, if the tensor's rows overlap."""
    if tensor.dtype == torch.float32:
        return tensor
    return tensor.to(torch.float32, memory_format=torch.contiguous_format)


def _call(function: str, sizes: dict[str, int], **tensors: Tensor | None) -> None:
    wide = {name: _in_fp32(tensor) for name, tensor in tensors.items() if tensor is not None}
    fields: dict[str, Any] = {
        name: (tensor.data_ptr(), tensor.stride()[:3]) if name in _STRIDED else tensor
        for name, tensor in wide.items()
    }
    call_cpu(function, Problem, **sizes, **fields)


def forward(
    _: Tensor, scan: Scan, softplus: bool, y: Tensor, last_state: Tensor, checkpoints: Tensor
) -> None:
    result = y if y.dtype == torch.float32 else torch.empty_like(y, dtype=torch.float32)
    outputs = {"y": result, "last_state": last_state, "checkpoints": checkpoints}
    _call("selective_scan_forward", _sizes(scan, softplus), **scan._asdict(), **outputs)
    y.copy_(result)


def backward(
    _: Tensor, scan: Scan, softplus: bool, dy: Tensor, d_last_state: Tensor | None, checkpoints: Tensor
) -> Scan:
    sizes, empty = _sizes(scan, softplus), scan.A.new_empty
    batch, groups, states, length = scan.B.shape
    du, d_delta, dz = empty(dy.shape), empty(dy.shape), None if scan.z is None else empty(dy.shape)
    d_coefficients = empty(batch, groups, sizes["parts"], 2 * states, length)
    d_parameters = empty(batch, sizes["dim"], 1, states + 2)
    inputs = {**scan._asdict(), "dy": dy, "d_last_state": d_last_state, "checkpoints": checkpoints}
    outputs = {
        "du": du,
        "d_delta": d_delta,
        "dz": dz,
        "d_coefficients": d_coefficients,
        "d_parameters": d_parameters,
    }
    _call("selective_scan_backward", sizes, **inputs, **outputs)
    return sum_gradients(du, d_delta, dz, d_coefficients, d_parameters)
