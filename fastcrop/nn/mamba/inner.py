"""The functions of mamba_ssm that do all of the block after its input projection.

Sequences are (batch, channels, L) with unit stride along L, as the scan wants them. Each projection is
arranged to keep that stride in both directions, so nothing is transposed in memory.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fastcrop.nn.tracing import traced_as
from fastcrop.ops.checks import check_tensor
from fastcrop.ops.convolution import causal_conv1d
from fastcrop.ops.selective_scan import selective_scan


class ScanInputs(NamedTuple):
    u: Tensor
    delta: Tensor
    B: Tensor
    C: Tensor
    z: Tensor


def project(weight: Tensor, x: Tensor) -> Tensor:
    """A linear layer over the channels of (batch, channels, L), as one matrix product."""
    batch, _, length = x.shape
    return (weight @ x.transpose(0, 1).flatten(1)).unflatten(1, (batch, length)).transpose(0, 1)


def project_out(y: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """The same with its result as (batch, L, channels)."""
    batch, _, length = y.shape
    bias = None if bias is None else bias.to(weight.dtype)
    return F.linear(y.transpose(0, 1).flatten(1).T, weight, bias).unflatten(0, (batch, length))


def split_channels(x: Tensor, sizes: list[int]) -> list[Tensor]:
    """Channels are outermost in what `project` returns, and so in the gradient that it gets back."""
    return [part.transpose(0, 1) for part in x.transpose(0, 1).split(sizes)]


def scan_inputs(
    xz: Tensor,
    conv1d_weight: Tensor,
    conv1d_bias: Tensor | None,
    x_proj_weight: Tensor,
    delta_proj_weight: Tensor,
    A: Tensor,
    B: Tensor | None,
    C: Tensor | None,
    B_proj_bias: Tensor | None,
    C_proj_bias: Tensor | None,
) -> ScanInputs:
    """B and C are projected from the input unless they are given."""
    check_tensor("delta_proj_weight", delta_proj_weight, ("dim", "rank"))
    (dim, rank), states = delta_proj_weight.shape, A.shape[-1] * (2 if A.is_complex() else 1)
    check_tensor("xz", xz, ("batch", 2 * dim, "L"))
    check_tensor("conv1d_weight", conv1d_weight, (dim, 1, "width"))
    check_tensor("x_proj_weight", x_proj_weight, ("rank + 2 N", dim))

    def coefficients(rows: Tensor, bias: Tensor | None) -> Tensor:
        rows = rows if bias is None else rows + bias.to(rows.dtype)[:, None]
        # The scan takes real and imaginary parts alternating along L.
        return rows.unflatten(1, (-1, 2)).transpose(2, 3).flatten(2) if A.is_complex() else rows

    x, z = split_channels(xz, [dim, dim])
    u = causal_conv1d(x, conv1d_weight.squeeze(1), conv1d_bias, silu=True)
    low_rank, rest = split_channels(project(x_proj_weight, u), [rank, len(x_proj_weight) - rank])
    B = coefficients(rest[:, :states], B_proj_bias) if B is None else B
    C = coefficients(rest[:, -states:], C_proj_bias) if C is None else C
    return ScanInputs(u, project(delta_proj_weight, low_rank), B, C, z)


@traced_as("MambaInnerFn")
def mamba_inner_fn(
    xz: Tensor,
    conv1d_weight: Tensor,
    conv1d_bias: Tensor | None,
    x_proj_weight: Tensor,
    delta_proj_weight: Tensor,
    out_proj_weight: Tensor,
    out_proj_bias: Tensor | None,
    A: Tensor,
    B: Tensor | None = None,
    C: Tensor | None = None,
    D: Tensor | None = None,
    delta_bias: Tensor | None = None,
    B_proj_bias: Tensor | None = None,
    C_proj_bias: Tensor | None = None,
    delta_softplus: bool = True,
    checkpoint_lvl: int = 1,
    b_rms_weight: Tensor | None = None,
    c_rms_weight: Tensor | None = None,
    dt_rms_weight: Tensor | None = None,
    b_c_dt_rms_eps: float = 1e-6,
) -> Tensor:
    """Convolution, projections, gated scan and output projection: (batch, 2 dim, L) to (batch, L, d_model).

    B, C and delta are RMS-normalised over their channels where a weight for that is given.
    `checkpoint_lvl` is ignored: nothing is computed twice.
    """

    def normalised(x: Tensor, weight: Tensor | None) -> Tensor:
        if weight is None:
            return x
        wide = torch.promote_types(x.dtype, torch.float32)
        return F.rms_norm(x.mT.to(wide), weight.shape, weight.to(wide), b_c_dt_rms_eps).to(x.dtype).mT

    u, delta, B, C, z = scan_inputs(
        xz, conv1d_weight, conv1d_bias, x_proj_weight, delta_proj_weight, A, B, C, B_proj_bias, C_proj_bias
    )
    delta, B, C = normalised(delta, dt_rms_weight), normalised(B, b_rms_weight), normalised(C, c_rms_weight)
    y = selective_scan(u, delta, A, B, C, D, z, delta_bias, delta_softplus)
    return project_out(y, out_proj_weight, out_proj_bias)
