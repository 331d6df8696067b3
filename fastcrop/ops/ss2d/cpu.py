"""The C++ scan in csrc/cpu/ss2d.cpp as a backend. It computes in fp32 whatever the dtype."""

import ctypes
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fastcrop.ops.cpu_threads import BLOCK, share_out
from fastcrop.ops.native import call_cpu, cpu_library, struct
from fastcrop.ops.ss2d.projection import after_projecting, through_projection

cpu_library()  # a missing library makes this backend fail to load

_SIZES = "batch height width channels rank states projection_width groups workers"
_POINTERS = "x projection dt_weight dt_bias A_logs Ds y dy padded_dt_weight dx d_projection d_parameters"


Problem = struct((ctypes.c_int64, _SIZES), (ctypes.c_void_p, _POINTERS))


def _describe(
    x: Tensor, projection: Tensor, dt_weight: Tensor, dt_bias: Tensor, A_logs: Tensor, Ds: Tensor
) -> dict[str, Any]:
    """The fields that both passes need."""
    batch, height, width, channels = x.shape
    groups, workers = share_out(batch, channels)
    return dict(
        batch=batch,
        height=height,
        width=width,
        channels=channels,
        rank=dt_weight.shape[-1],
        states=A_logs.shape[-1],
        projection_width=projection.shape[-1],
        groups=groups,
        workers=workers,
        x=x.float(),
        projection=projection.float(),
        dt_weight=dt_weight,
        dt_bias=dt_bias,
        A_logs=A_logs,
        Ds=Ds,
    )


@after_projecting
def forward(*tensors: Tensor) -> None:
    *inputs, y = tensors
    merged = y if y.dtype == torch.float32 else torch.empty_like(y, dtype=torch.float32)
    call_cpu("ss2d_forward", Problem, **_describe(*inputs), y=merged)
    y.copy_(merged)


@through_projection
def backward(*tensors: Tensor) -> tuple[Tensor, ...]:
    x, projection, dt_weight, *_, dy = tensors
    problem = _describe(*tensors[:-1])
    channels, groups = problem["channels"], problem["groups"]
    table_rows = [problem["rank"], 1, 1, problem["states"]]
    padded = F.pad(dt_weight, (0, -problem["rank"] % BLOCK, 0, -channels % BLOCK))
    dx, d_projection = padded.new_empty(x.shape), padded.new_empty(groups, *projection.shape)
    d_parameters = padded.new_zeros(problem["workers"], 4, padded.shape[1] // BLOCK, sum(table_rows), BLOCK)
    outputs = {"dx": dx, "d_projection": d_projection, "d_parameters": d_parameters}
    call_cpu("ss2d_backward", Problem, **problem, **outputs, dy=dy.float(), padded_dt_weight=padded)

    by_channel = d_parameters.sum(0).mT.flatten(1, 2)[:, :channels]
    d_weight, d_bias, dDs, dA_logs = by_channel.split(table_rows, dim=-1)
    d_projection = (d_projection.sum(0) if groups > 1 else d_projection[0]).to(x.dtype)
    return dx.to(x.dtype), d_projection, d_weight, d_bias[..., 0], dA_logs.flatten(0, 1), dDs.flatten()
