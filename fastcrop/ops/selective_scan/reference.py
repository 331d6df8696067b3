"""The reference scan as a backend. Autograd is off inside an operator, so backward is written out."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fastcrop.reference.selective_scan import by_step, states, step_size
from fastcrop.triton_kernels.selective_scan.arguments import CHUNK, Scan, plane_size


def _widened(scan: Scan) -> Scan:
    scan = scan._replace(A=scan.A.clamp(min=-1e30))  # backward multiplies it by states that have decayed to 0
    return Scan._make(None if tensor is None else tensor.to(scan.A.dtype) for tensor in scan)


def _skip(D: Tensor | None, u: Tensor) -> Tensor | float:
    return 0.0 if D is None else D[:, None] * u


def forward(
    _: Tensor, scan: Scan, softplus: bool, y: Tensor, last_state: Tensor, checkpoints: Tensor
) -> None:
    u, delta, A, B, C, D, z, delta_bias = _widened(scan)
    walk = zip(states(u, step_size(delta, delta_bias, softplus), A, B), by_step(C, u, A), strict=True)
    outputs, previous = [], torch.zeros_like(last_state)
    (batch, dim, L), N = u.shape, A.shape[1]
    entering = checkpoints[: plane_size(batch, dim, L, N)].view(batch, dim, -1, N)
    for t, (h, C_t) in enumerate(walk):
        if t % CHUNK == 0:
            entering[:, :, t // CHUNK] = previous
        outputs.append((h * C_t).sum(-1))
        previous = h
    last_state.copy_(previous)
    ungated = torch.stack(outputs, dim=-1) + _skip(D, u)
    y.copy_(ungated if z is None else ungated * F.silu(z))


def backward(
    _: Tensor, scan: Scan, softplus: bool, dy: Tensor, d_last_state: Tensor | None, checkpoints: Tensor
) -> Scan:
    u, delta, A, B, C, D, z, delta_bias = _widened(scan)
    dt, dy = step_size(delta, delta_bias, softplus), dy.to(u.dtype)
    h = torch.stack([A.new_zeros(len(u), *A.shape), *states(u, dt, A, B)], dim=-1)  # (batch, dim, N, 1 + L)
    groups = B.shape[1]
    B, C = (t.repeat_interleave(len(A) // groups, dim=1) for t in (B, C))

    dz = None
    if z is not None:
        ungated, sigmoid = (C * h[..., 1:]).sum(2) + _skip(D, u), z.sigmoid()
        dz, dy = dy * ungated * sigmoid * (1 + z * (1 - sigmoid)), dy * z * sigmoid

    decay, g = torch.exp(dt[:, :, None] * A[..., None]), dy[:, :, None] * C
    if d_last_state is not None:
        g[..., -1] += d_last_state
    for t in reversed(range(g.shape[-1] - 1)):  # g becomes the gradient of h
        g[..., t] += decay[..., t + 1] * g[..., t + 1]
    d_exponent, d_dt_u = g * decay * h[..., :-1], (g * B).sum(2)
    d_delta = (d_exponent * A[..., None]).sum(2) + d_dt_u * u
    if softplus:
        d_delta *= -torch.expm1(-dt)

    dB, dC = (
        t.unflatten(1, (groups, -1)).sum(2) for t in (g * (dt * u)[:, :, None], h[..., 1:] * dy[:, :, None])
    )
    dA = (d_exponent * dt[:, :, None]).sum((0, 3))
    return Scan(
        d_dt_u * dt + _skip(D, dy), d_delta, dA, dB, dC, (dy * u).sum((0, 2)), dz, d_delta.sum((0, 2))
    )
