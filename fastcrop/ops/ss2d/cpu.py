"""The C++ scan in csrc/cpu/ss2d.cpp as a backend. It computes in fp32 whatever the dtype."""

import ctypes
import math

import torch
import torch.nn.functional as F
from torch import Tensor

from fastcrop.ops.native import call_cpu, cpu_library

cpu_library()  # a missing library makes this backend fail to load

BLOCK = 16  # kBlock
_SIZES = "batch height width channels rank states projection_width groups workers"
_POINTERS = "x projection parameters y dy dt_weight dx d_projection d_parameters"


class Problem(ctypes.Structure):
    _fields_ = [(name, ctypes.c_int64) for name in _SIZES.split()] + [
        (name, ctypes.c_void_p) for name in _POINTERS.split()
    ]


def _sizes(x: Tensor, projection: Tensor, dt_weight: Tensor, A_logs: Tensor) -> dict[str, int]:
    batch, height, width, channels = x.shape
    threads = torch.get_num_threads()
    # Split each image's channels only as far as it takes to give every thread an equal share.
    groups = 1 if batch >= 8 * threads else min(threads // math.gcd(batch, threads), -(-channels // BLOCK))
    return {
        "batch": batch,
        "height": height,
        "width": width,
        "channels": channels,
        "rank": dt_weight.shape[-1],
        "states": A_logs.shape[-1],
        "projection_width": projection.shape[-1],
        "groups": groups,
        "workers": min(threads, batch * groups),
    }


def _by_block(dt_weight: Tensor, dt_bias: Tensor, A: Tensor, Ds: Tensor) -> Tensor:
    """Every parameter of a block of channels side by side: (4, blocks, R + 2 + N, BLOCK)."""
    channels = dt_weight.shape[1]
    table = torch.cat([dt_weight, dt_bias[..., None], Ds.view(4, -1, 1), A.view(4, channels, -1)], dim=-1)
    if channels % BLOCK:
        table = F.pad(table, (0, 0, 0, -channels % BLOCK))
    return table.unflatten(1, (-1, BLOCK)).mT.contiguous()


def forward(
    x: Tensor, projection: Tensor, dt_weight: Tensor, dt_bias: Tensor, A_logs: Tensor, Ds: Tensor, y: Tensor
) -> None:
    merged = y if y.dtype == torch.float32 else torch.empty_like(y, dtype=torch.float32)
    call_cpu(
        "ss2d_forward",
        Problem,
        **_sizes(x, projection, dt_weight, A_logs),
        x=x.float(),
        projection=projection.float(),
        parameters=_by_block(dt_weight, dt_bias, -A_logs.exp(), Ds),
        y=merged,
    )
    y.copy_(merged)


def backward(
    x: Tensor, projection: Tensor, dt_weight: Tensor, dt_bias: Tensor, A_logs: Tensor, Ds: Tensor, dy: Tensor
) -> tuple[Tensor, ...]:
    sizes = _sizes(x, projection, dt_weight, A_logs)
    channels, rank, states = sizes["channels"], sizes["rank"], sizes["states"]
    A = -A_logs.exp()
    parameters = _by_block(dt_weight, dt_bias, A, Ds)
    dx = parameters.new_empty(x.shape)
    d_projection = parameters.new_empty(sizes["groups"], *projection.shape)
    d_parameters = parameters.new_zeros(sizes["workers"], *parameters.shape)
    call_cpu(
        "ss2d_backward",
        Problem,
        **sizes,
        x=x.float(),
        projection=projection.float(),
        parameters=parameters,
        dy=dy.float(),
        dt_weight=F.pad(dt_weight, (0, -rank % BLOCK, 0, -channels % BLOCK)),
        dx=dx,
        d_projection=d_projection,
        d_parameters=d_parameters,
    )
    table = d_parameters.sum(0).mT.flatten(1, 2)[:, :channels]
    d_weight, d_bias, dDs, dA = table.split([rank, 1, 1, states], dim=-1)
    d_projection = d_projection.sum(0) if sizes["groups"] > 1 else d_projection[0]
    return (
        dx.to(x.dtype),
        d_projection.to(x.dtype),
        d_weight,
        d_bias[..., 0],
        dA.flatten(0, 1) * A,
        dDs.flatten(),
    )
