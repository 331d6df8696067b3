"""The C++ scan in csrc/cpu/selective_scan.cpp as a backend. It computes in fp32 whatever the dtype."""

from ctypes import c_int64, c_void_p
from typing import Any

import torch
from torch import Tensor

from fastcrop.ops.cpu_threads import share_out
from fastcrop.ops.native import Array, call_cpu, cpu_library, readable, struct, writable
from fastcrop.ops.selective_scan.arguments import Scan

cpu_library()  # a missing library makes this backend fail to load

Problem = struct(
    (c_int64, "batch dim length states groups softplus parts workers"),
    (Array, "u delta z y dy du d_delta dz B C dB dC"),
    (c_void_p, "A D delta_bias last_state checkpoints d_last_state dA dD d_bias"),
)
_GRADIENTS = "du", "d_delta", "dA", "dB", "dC", "dD", "dz", "d_bias"  # in the order of a Scan


def _describe(scan: Scan, softplus: bool) -> dict[str, Any]:
    """The fields that both passes need."""
    (batch, groups, states, length), dim = scan.B.shape, scan.A.shape[0]
    parts, workers = share_out(batch * groups, dim // groups)
    return dict(
        zip(Scan._fields, scan, strict=True),
        batch=batch,
        dim=dim,
        length=length,
        states=states,
        groups=groups,
        softplus=softplus,
        parts=parts,
        workers=workers,
    )


def _readable(scan: Scan) -> Scan:
    if scan.u.dtype != torch.float16:
        return scan
    return Scan._make(None if tensor is None else readable(tensor) for tensor in scan)


def forward(
    _: Tensor, scan: Scan, softplus: bool, y: Tensor, last_state: Tensor, checkpoints: Tensor
) -> None:
    problem, result = _describe(_readable(scan), softplus), writable(y)
    call_cpu(
        "selective_scan_forward", Problem, **problem, y=result, last_state=last_state, checkpoints=checkpoints
    )
    if result is not y:
        y.copy_(result)


def backward(
    _: Tensor, scan: Scan, softplus: bool, dy: Tensor, d_last_state: Tensor | None, checkpoints: Tensor
) -> Scan:
    scan = _readable(scan)
    grads = Scan._make(
        [None if t is None else torch.empty_like(t, memory_format=torch.contiguous_format) for t in scan]
    )
    call_cpu(
        "selective_scan_backward",
        Problem,
        **_describe(scan, softplus),
        **dict(zip(_GRADIENTS, grads, strict=True)),
        dy=readable(dy),
        d_last_state=d_last_state,
        checkpoints=checkpoints,
    )
    return grads
