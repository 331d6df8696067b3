"""The `causal_conv1d` package."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fastcrop.nn.mamba.decoding import shift_in
from fastcrop.ops.autocast import without_autocast
from fastcrop.ops.checks import check_tensor
from fastcrop.ops.convolution import causal_conv1d


def causal_conv1d_fn(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    seq_idx: Tensor | str | None = None,
    initial_states: Tensor | str | None = None,
    return_final_states: bool = False,
    final_states_out: Tensor | None = None,
    activation: str | None = None,
) -> Any:
    """Convolve each channel of (batch, dim, L) with its row of a (dim, width) weight. Autocast casts nothing.

    `activation` came fourth in version 1.0 and fifth in 1.1, and is taken in those places too.

    Args:
        seq_idx: (batch, L). A step sees only steps with its own number. A negative number gives zero.
        initial_states: (batch, dim, width - 1), the inputs before the first.
        return_final_states: also return the last `width - 1` inputs, in `final_states_out` if that is given.
    """
    if isinstance(seq_idx, str):
        seq_idx, activation = None, seq_idx
    if isinstance(initial_states, str):
        initial_states, activation = None, initial_states
    if seq_idx is not None and return_final_states:
        raise ValueError("seq_idx cannot be combined with return_final_states")
    check_tensor("x", x, ("batch", "dim", "L"))
    check_tensor("weight", weight, (x.shape[1], "width"))
    silu, history, (batch, dim, length) = _is_silu(activation), weight.shape[1] - 1, x.shape
    if seq_idx is not None and seq_idx.shape != (batch, length):
        raise ValueError(f"seq_idx must have shape {batch, length}, got {tuple(seq_idx.shape)}")
    if initial_states is not None:
        check_tensor("initial_states", initial_states, (batch, dim, history), device=x.device)
        x = torch.cat([initial_states.to(x.dtype), x], dim=2)
        if seq_idx is not None:  # they belong to the first sequence
            seq_idx = torch.cat([seq_idx[:, :1].expand(-1, history), seq_idx], dim=1)
    y = _convolve(x, weight, bias, silu) if seq_idx is None else _packed(x, weight, bias, seq_idx, silu)
    y = y if initial_states is None else y[:, :, history:]
    if not return_final_states:
        return y
    final_states = F.pad(x, (history - x.shape[2], 0))  # a negative padding crops
    return y, final_states if final_states_out is None else final_states_out.copy_(final_states)


def causal_conv1d_update(
    x: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    cache_seqlens: Tensor | None = None,
    conv_state_indices: Tensor | None = None,
) -> Tensor:
    """Convolve more steps, (batch, dim) or (batch, dim, L), and keep the latest inputs in `conv_state`.

    Args:
        cache_seqlens: (batch,). The state is then a ring, and this is where the next input goes.
        conv_state_indices: (batch,), each sample's row of the state. A negative one gives zeros.
    """
    silu, width = _is_silu(activation), weight.shape[1]
    steps = x[:, :, None] if x.dim() == 2 else x
    rows = conv_state if conv_state_indices is None else conv_state[conv_state_indices.clamp(min=0)]
    if cache_seqlens is None:
        window = shift_in(rows, steps, width)
    else:
        oldest_first = _ring_positions(cache_seqlens, rows)
        unrolled = rows.gather(2, oldest_first)
        window = shift_in(unrolled, steps, width)
        rows.scatter_(2, _ring_positions(cache_seqlens + steps.shape[2], rows), unrolled)
    y = _convolve(window, weight, bias, silu)[:, :, width - 1 :]
    if conv_state_indices is not None:
        present = conv_state_indices >= 0
        conv_state[conv_state_indices[present]] = rows[present]
        y = y.masked_fill(~present[:, None, None], 0)
    return y.reshape(x.shape)


def _is_silu(activation: str | None) -> bool:
    if activation not in (None, "silu", "swish"):
        raise ValueError(f"activation must be None, 'silu' or 'swish', got {activation!r}")
    return activation is not None


def _convolve(x: Tensor, weight: Tensor, bias: Tensor | None, silu: bool) -> Tensor:
    with without_autocast(x.device):
        return causal_conv1d(x, weight, bias, silu=silu)


def _packed(x: Tensor, weight: Tensor, bias: Tensor | None, seq_idx: Tensor, silu: bool) -> Tensor:
    width, numbers = weight.shape[1], seq_idx[:, None]
    windows = F.pad(x.to(torch.promote_types(x.dtype, torch.float32)), (width - 1, 0)).unfold(2, width, 1)
    same = F.pad(numbers, (width - 1, 0), value=-1).unfold(2, width, 1) == numbers[..., None]
    y = (windows.where(same, 0) * weight[:, None]).sum(3)
    y = y if bias is None else y + bias[:, None]
    return (F.silu(y) if silu else y).where(numbers >= 0, 0).to(x.dtype)


def _ring_positions(start: Tensor, ring: Tensor) -> Tensor:
    length = ring.shape[2]
    return ((start[:, None, None] + torch.arange(length, device=ring.device)) % length).expand(ring.shape)
