"""The fused norm in plain PyTorch. Autograd is off inside an operator, so backward is written out."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fastcrop.ops.autocast import cast, dense
from fastcrop.ops.plain_form import widened
from fastcrop.reference.norm import norm, residual_sum


def plain_form(x: Tensor, *arguments: Any) -> tuple[Any, Tensor]:
    """The norm, or None without its `dtype`, and the sum."""
    residual, scale, weight, bias, gate, eps, rms, silu, merge, dtype, sum_dtype = arguments
    x = x.sum(0) if merge else x
    if sum_dtype:
        x = cast(residual_sum(*widened(x, residual, scale)), sum_dtype)
    if not dtype:
        return None, x
    wide, weight, bias, gate = widened(x, weight, bias, gate)
    return cast(norm(wide, weight, bias, gate, eps, rms, silu), dtype), x


def forward(*arguments: Any) -> tuple[Tensor | None, ...]:
    results = zip(plain_form(*arguments), arguments[-2:], strict=True)
    return tuple(t.clone(memory_format=torch.contiguous_format) if dtype else None for t, dtype in results)


def backward(*arguments: Any) -> tuple[Tensor | None, ...]:
    *tensors, eps, rms, silu, x_dtype, residual_dtype = arguments
    x, g, d_sum, scale, weight, bias, gate = widened(*tensors)
    centred = x if rms else x - x.mean(-1, keepdim=True)
    inverse_deviation = (centred.square().mean(-1, keepdim=True) + eps).rsqrt()
    standard, d_gate = centred * inverse_deviation, None
    if gate is not None:
        d_gate = g * norm(x, weight, bias, None, eps, rms)
        d_gate = dense(torch.ops.aten.silu_backward(d_gate, gate) if silu else d_gate, tensors[-1].dtype)
        g = g * (F.silu(gate) if silu else gate)
    d_parameters = torch.stack([terms.sum_to_size(x.shape[-1]) for terms in (g * standard, g)])

    g = g if weight is None else g * weight
    g = g - standard * (g * standard).mean(-1, keepdim=True) - (0 if rms else g.mean(-1, keepdim=True))
    g = g * inverse_deviation + (0 if d_sum is None else d_sum)
    d_residual = dense(g.clone(), residual_dtype) if residual_dtype else None
    return d_parameters, dense(residual_sum(g, None, scale), x_dtype), d_residual, d_gate
