"""VMamba's four-direction selective scan, written to be read against the equations."""

from collections.abc import Iterator, Sequence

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
    u, _, dt, A, B, C = scan_arguments(x, projection, dt_weight, dt_bias, A_logs)
    outputs = [(h * C_t[:, :, None]).sum(-1) for h, C_t in zip(states(u, dt, A, B), C.unbind(1), strict=True)]
    y = torch.stack(outputs, dim=1) + Ds.view(4, -1) * u
    first, second, third, fourth = as_maps(y, height=x.shape[1])
    return first + second + third + fourth


def scan_arguments(
    x: Tensor, projection: Tensor, dt_weight: Tensor, dt_bias: Tensor, A_logs: Tensor
) -> tuple[Tensor, ...]:
    """u, the low-rank step, dt, A, B and C. A is (4, d, n), and the rest are sequences."""
    R, N = dt_weight.shape[-1], A_logs.shape[-1]
    low_rank, B, C = as_sequences(projection.unbind(3)).split([R, N, N], dim=-1)
    dt = F.softplus(einsum(low_rank, dt_weight, "b t k r, k d r -> b t k d") + dt_bias, threshold=40)
    return as_sequences([x] * 4), low_rank, dt, -A_logs.exp().unflatten(0, (4, -1)), B, C


def states(u: Tensor, dt: Tensor, A: Tensor, B: Tensor) -> Iterator[Tensor]:
    """h at each step, (batch, 4, d, n)."""
    h = u.new_zeros(u.shape[0], *A.shape)
    for u_t, dt_t, B_t in zip(u.unbind(1), dt.unbind(1), B.unbind(1), strict=True):
        h = torch.exp(dt_t[..., None] * A) * h + (dt_t * u_t)[..., None] * B_t[:, :, None]
        yield h


_ORDERS = ["b (h w) c", "b (w h) c"] * 2  # by row and by column; the last two run in reverse


def as_sequences(maps: Sequence[Tensor]) -> Tensor:
    """Four maps, each read in its own direction: (batch, t, 4, c)."""
    lines = [rearrange(m, f"b h w c -> {order}") for m, order in zip(maps, _ORDERS, strict=True)]
    return torch.stack([line.flip(1) if k >= 2 else line for k, line in enumerate(lines)], dim=2)


def as_maps(sequences: Tensor, height: int) -> list[Tensor]:
    """The inverse of `as_sequences`."""
    lines = [line.flip(1) if k >= 2 else line for k, line in enumerate(sequences.unbind(2))]
    return [rearrange(m, f"{order} -> b h w c", h=height) for m, order in zip(lines, _ORDERS, strict=True)]
