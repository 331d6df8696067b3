"""The kernels in csrc/cuda/ss2d.cu as a backend."""

from ctypes import c_int, c_void_p
from typing import Any

import torch
from torch import Tensor

from fastcrop.ops import native
from fastcrop.ops.segments import Segments, cut, parameter_gradients
from fastcrop.ops.ss2d.projection import after_projecting, through_projection

native.cuda_library()  # a missing library makes this backend fail to load

RUN, WARP = 16, 32  # kRun, kWarp
# For each multiprocessor: several times what it holds, so that the last ones matter little.
_WARPS_WANTED = 64

Problem = native.struct(
    (Segments, "segments"),
    (c_int, "height width pixels rank"),
    (native.Array, "x dy projection y dx d_delta dBC"),
    (c_void_p, "dt_weight dt_bias Ds checkpoints"),
)


def _describe(
    x: Tensor, projection: Tensor, dt_weight: Tensor, dt_bias: Tensor, A_logs: Tensor, Ds: Tensor, tables: str
) -> dict[str, Any]:
    """The fields that both passes need."""
    batch, height, width, channels = x.shape
    wanted = native.multiprocessors(x.device) * _WARPS_WANTED // (4 * batch * -(-channels // WARP))
    A = -A_logs.exp().clamp(max=1e30).view(4, channels, -1)  # infinity would make a NaN of a decay of zero
    return dict(
        segments=cut(4 * batch, height * width, RUN, wanted, A, tables),
        height=height,
        width=width,
        pixels=height * width,
        rank=dt_weight.shape[-1],
        x=x.flatten(1, 2),
        projection=projection.flatten(1, 2),
        dt_weight=dt_weight.mT.contiguous(),
        dt_bias=dt_bias,
        Ds=Ds,
    )


def _for_each_direction(like: Tensor) -> Tensor:
    batch, height, width, channels = like.shape
    return like.new_empty(batch, height * width, 4, channels)


@after_projecting
def forward(
    x: Tensor, projection: Tensor, dt_weight: Tensor, dt_bias: Tensor, A_logs: Tensor, Ds: Tensor, y: Tensor
) -> None:
    ys = _for_each_direction(y)
    native.call_cuda(
        "ss2d_forward", Problem, **_describe(x, projection, dt_weight, dt_bias, A_logs, Ds, "h"), y=ys
    )
    torch.sum(ys, dim=2, out=y.flatten(1, 2))


@through_projection
def backward(
    x: Tensor, projection: Tensor, dt_weight: Tensor, dt_bias: Tensor, A_logs: Tensor, Ds: Tensor, dy: Tensor
) -> tuple[Tensor, ...]:
    problem = _describe(x, projection, dt_weight, dt_bias, A_logs, Ds, "h m d_parameters")
    dxs, d_delta = _for_each_direction(x), _for_each_direction(x)
    (batch, pixels, _, channels), rank, states = dxs.shape, problem["rank"], A_logs.shape[-1]
    dBC = Ds.new_empty(batch, pixels, 4, -(-channels // WARP), 2 * states)
    native.call_cuda(
        "ss2d_backward",
        Problem,
        **problem,
        dy=dy.flatten(1, 2),
        dx=dxs,
        d_delta=d_delta,
        dBC=dBC.flatten(3),
        checkpoints=Ds.new_empty(4 * batch, -(-pixels // RUN), states + 1, channels),
    )
    dA, dDs, d_bias = parameter_gradients(problem["segments"])

    # The step's projection sums over channels and over pixels, which is work for tensor cores.
    d_delta, rows = d_delta.flatten(0, 1), projection.flatten(0, 2)
    d_weight = torch.stack([d_delta[:, k].T @ rows[:, k] for k in range(4)])[..., :rank]
    d_rows = torch.zeros_like(rows)
    d_rows[..., :rank] = (d_delta.transpose(0, 1) @ dt_weight.to(x.dtype)).transpose(0, 1)
    d_rows[..., rank : rank + 2 * states] = dBC.flatten(0, 1).sum(2)
    dA_logs = (dA * problem["segments"]["A"].mT).flatten(0, 1)
    return dxs.sum(2).view_as(x), d_rows.view_as(projection), d_weight, d_bias, dA_logs, dDs.flatten()
