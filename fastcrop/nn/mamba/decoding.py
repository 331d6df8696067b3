"""Decoding one step at a time: the cache, and the two updates of it. The names are mamba_ssm's."""

from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fastcrop.ops.checks import check_tensor


@dataclass
class InferenceParams:
    """The layers' states, by `layer_idx`. After each call, the caller adds its length to `seqlen_offset`."""

    max_seqlen: int
    max_batch_size: int
    seqlen_offset: int = 0
    batch_size_offset: int = 0
    key_value_memory_dict: dict[Any, Any] = field(default_factory=dict)
    lengths_per_sample: Tensor | None = None

    def reset(self, max_seqlen: int, max_batch_size: int) -> None:
        self.max_seqlen, self.max_batch_size, self.seqlen_offset = max_seqlen, max_batch_size, 0
        if self.lengths_per_sample is not None:
            self.lengths_per_sample.zero_()


def shift_in(conv_state: Tensor, x: Tensor, width: int) -> Tensor:
    """Append (batch, dim, L) inputs to the state, in place. Returns them after `width - 1` earlier ones."""
    check_tensor("conv_state", conv_state, (*x.shape[:2], "length"), device=x.device)
    if (kept := conv_state.shape[2]) < width - 1:
        raise ValueError(f"conv_state must hold at least {width - 1} steps, got {kept}")
    joined = torch.cat([conv_state.to(x.dtype), x], dim=2)
    conv_state.copy_(joined[:, :, x.shape[2] :].detach())
    return joined[:, :, kept - (width - 1) :]


def selective_state_update(
    state: Tensor,
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    z: Tensor | None = None,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
) -> Tensor:
    """One step of `fastcrop.selective_scan`, which updates the (batch, dim, N) state in place.

    x, dt and z are (batch, dim), and B and C are (batch, N). As in mamba_ssm, a size for heads may come
    before dim in every argument; B and C are then (batch, groups, N), each group serving a run of heads.
    """
    check_tensor("state", state, (*x.shape, "N"), device=x.device)
    check_tensor("A", A, state.shape[1:], device=x.device)
    check_tensor("dt", dt, x.shape, device=x.device)

    def for_each_channel(name: str, rows: Tensor) -> Tensor:
        check_tensor(name, rows, (len(x), *["groups"] * (x.dim() - 2), A.shape[-1]), device=x.device)
        return (rows if x.dim() == 2 else rows.repeat_interleave(x.shape[1] // rows.shape[1], 1)).unsqueeze(
            -2
        )

    dt = dt.to(torch.promote_types(x.dtype, torch.float32))
    dt = dt if dt_bias is None else dt + dt_bias
    dt = F.softplus(dt) if dt_softplus else dt
    h = torch.exp(dt[..., None] * A) * state + (dt * x)[..., None] * for_each_channel("B", B)
    state.copy_(h.detach())
    y = (h * for_each_channel("C", C)).sum(-1)
    y = y if D is None else y + D * x
    return (y if z is None else y * F.silu(z)).to(x.dtype)
