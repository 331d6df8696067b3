"""The reference scan as a backend. Autograd is off inside an operator, so backward is written out."""

import torch
from einops import einsum
from torch import Tensor

from fastcrop.ops.ss2d.projection import after_projecting, through_projection
from fastcrop.reference.ss2d import as_maps, as_sequences, scan_and_merge, scan_arguments, states


def _widened(x: Tensor, projection: Tensor, dt_weight: Tensor, A_logs: Tensor) -> tuple[Tensor, Tensor]:
    unpadded = projection[..., : dt_weight.shape[-1] + 2 * A_logs.shape[-1]]
    return x.to(A_logs.dtype), unpadded.to(A_logs.dtype)


@after_projecting
def forward(
    x: Tensor, projection: Tensor, dt_weight: Tensor, dt_bias: Tensor, A_logs: Tensor, Ds: Tensor, y: Tensor
) -> None:
    y.copy_(scan_and_merge(*_widened(x, projection, dt_weight, A_logs), dt_weight, dt_bias, A_logs, Ds))


@through_projection
def backward(
    x: Tensor, projection: Tensor, dt_weight: Tensor, dt_bias: Tensor, A_logs: Tensor, Ds: Tensor, dy: Tensor
) -> tuple[Tensor, ...]:
    u, low_rank, dt, A, B, C = scan_arguments(
        *_widened(x, projection, dt_weight, A_logs), dt_weight, dt_bias, A_logs
    )
    A = A.clamp(min=-1e30)  # infinity would make a NaN of a decay of zero
    dy = as_sequences([dy.to(u.dtype)] * 4)
    h = torch.stack([u.new_zeros(len(u), *A.shape), *states(u, dt, A, B)], dim=1)

    decay, g = torch.exp(dt[..., None] * A), dy[..., None] * C[..., None, :]
    for t in reversed(range(g.shape[1] - 1)):  # g becomes the gradient of h
        g[:, t] += decay[:, t + 1] * g[:, t + 1]
    d_exponent = g * decay * h[:, :-1]
    d_dt_u = (g * B[..., None, :]).sum(-1)
    d_delta = ((d_exponent * A).sum(-1) + d_dt_u * u) * -torch.expm1(-dt)  # the slope of softplus

    dx = torch.stack(as_maps(d_dt_u * dt + Ds.view(4, -1) * dy, x.shape[1])).sum(0)
    d_low_rank = einsum(d_delta, dt_weight, "b t k d, k d r -> b t k r")
    dB, dC = (g * (dt * u)[..., None]).sum(-2), (h[:, 1:] * dy[..., None]).sum(-2)
    d_rows = torch.cat([d_low_rank, dB, dC], dim=-1)
    d_projection = torch.zeros_like(projection)
    d_projection[..., : d_rows.shape[-1]] = torch.stack(as_maps(d_rows, x.shape[1]), dim=3)
    return (
        dx.to(x.dtype).contiguous(),
        d_projection,
        einsum(d_delta, low_rank, "b t k d, b t k r -> k d r"),
        d_delta.sum((0, 1)),
        ((d_exponent * dt[..., None]).sum((0, 1)) * A).flatten(0, 1),
        (dy * u).sum((0, 1)).flatten(),
    )
