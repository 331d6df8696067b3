"""VMamba's four-direction selective scan, written to be read against the equations."""

import torch
import torch.nn.functional as F
from einops import einsum, rearrange
from torch import Tensor


def ss2d(
    x: Tensor,
    x_proj_weight: Tensor,
    dt_projs_weight: Tensor,
    dt_projs_bias: Tensor,
    A_logs: Tensor,
    Ds: Tensor,
) -> Tensor:
    """`fastcrop.ss2d` for arguments of one dtype, in which it also computes."""
    projection = einsum(x, x_proj_weight, "b h w d, k p d -> b h w k p")
    return scan_and_merge(x, projection, dt_projs_weight, dt_projs_bias, A_logs, Ds)


def scan_and_merge(
    x: Tensor, projection: Tensor, dt_weight: Tensor, dt_bias: Tensor, A_logs: Tensor, Ds: Tensor
) -> Tensor:
    """The core after its first projection, which holds each pixel's low-rank step, B and C."""
    height, width = x.shape[1:3]
    rank, states = dt_weight.shape[-1], A_logs.shape[-1]
    A = -rearrange(A_logs, "(k d) n -> k d n", k=4).exp()

    row_major = torch.arange(height * width, device=x.device)
    column_major = row_major.view(height, width).T.flatten()
    orders = torch.stack([row_major, column_major, row_major.flip(0), column_major.flip(0)], dim=1)
    direction = torch.arange(4, device=x.device)

    u = x.flatten(1, 2)[:, orders]
    low_rank, B, C = projection.flatten(1, 2)[:, orders, direction].split([rank, states, states], dim=-1)
    dt = F.softplus(einsum(low_rank, dt_weight, "b t k r, k d r -> b t k d") + dt_bias, threshold=40)

    h = x.new_zeros(len(x), *A.shape)
    outputs = []
    for dt_t, u_t, B_t, C_t in zip(dt.unbind(1), u.unbind(1), B.unbind(1), C.unbind(1), strict=True):
        h = torch.exp(dt_t[..., None] * A) * h + (dt_t * u_t)[..., None] * B_t[:, :, None]
        outputs.append((h * C_t[:, :, None]).sum(-1))
    y = torch.stack(outputs, dim=1) + Ds.view(4, -1) * u

    return y[:, orders.argsort(dim=0), direction].sum(2).view(x.shape)
