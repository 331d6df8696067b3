"""Mamba's selective scan, written to be read against the equations."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor


def selective_scan(
    u: Tensor,
    delta: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    z: Tensor | None = None,
    delta_bias: Tensor | None = None,
    delta_softplus: bool = False,
) -> tuple[Tensor, Tensor]:
    """`fastcrop.selective_scan`'s output and last state, both in at least fp32."""
    u, delta = (t.to(torch.promote_types(u.dtype, torch.float32)) for t in (u, delta))
    dt = step_size(delta, delta_bias, delta_softplus)
    h, outputs = (u[..., :0].sum(-1, keepdim=True) * A), []
    for h, C_t in zip(states(u, dt, A, B), by_step(C, u, A), strict=True):
        outputs.append((h * C_t).sum(-1))
    y = torch.stack(outputs, dim=-1) if outputs else torch.zeros_like(u)
    if A.is_complex():
        y = 2 * y.real
    if D is not None:
        y = y + D[:, None] * u
    return y if z is None else y * F.silu(z.to(y.dtype)), h


def step_size(delta: Tensor, delta_bias: Tensor | None, delta_softplus: bool) -> Tensor:
    delta = delta if delta_bias is None else delta + delta_bias[:, None]
    return F.softplus(delta, threshold=40) if delta_softplus else delta


def states(u: Tensor, dt: Tensor, A: Tensor, B: Tensor) -> Iterator[Tensor]:
    """h at each step, (batch, dim, N)."""
    h = u.new_zeros(())
    for u_t, dt_t, B_t in zip(u.unbind(-1), dt.unbind(-1), by_step(B, u, A), strict=True):
        h = torch.exp(dt_t[..., None] * A) * h + (dt_t * u_t)[..., None] * B_t
        yield h


def by_step(coefficients: Tensor, u: Tensor, A: Tensor) -> Iterator[Tensor]:
    """B or C at each step, in a shape that broadcasts to (batch, dim, N)."""
    _, dim, length = u.shape
    if coefficients.dim() == 2:
        return iter([coefficients] * length)
    grouped = (coefficients[:, None] if coefficients.dim() == 3 else coefficients).to(u.dtype)
    if A.is_complex():
        grouped = torch.complex(grouped[..., 0::2], grouped[..., 1::2])
    groups = grouped.shape[1]
    return (step if groups == 1 else step.repeat_interleave(dim // groups, 1) for step in grouped.unbind(-1))
