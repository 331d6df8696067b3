"""`add_norm` and `norm`."""

import torch
from torch import Tensor

from fastcrop.ops.autocast import follow_autocast, without_autocast
from fastcrop.ops.backends import check_backend
from fastcrop.ops.checks import check_tensor
from fastcrop.reference import norm as reference


def add_norm(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    scale: Tensor | None = None,
    eps: float = 1e-5,
    rms: bool = False,
    dtype: torch.dtype | None = None,
    residual_dtype: torch.dtype | None = None,
    backend: str | None = None,
) -> tuple[Tensor, Tensor]:
    """The norm of `residual + scale * x`, and that sum."""
    _check(x, weight, bias, backend, residual=residual)
    if scale is not None:
        check_tensor("scale", scale, x.shape[:1], device=x.device)
    total = reference.residual_sum(*_widened(x, residual, scale))
    total = total.to(residual_dtype or (x if residual is None else residual).dtype)
    return norm(total, weight, bias, eps=eps, rms=rms, dtype=dtype or follow_autocast(x).dtype), total


def norm(
    x: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    gate: Tensor | None = None,
    silu: bool = True,
    eps: float = 1e-5,
    rms: bool = False,
    dtype: torch.dtype | None = None,
    backend: str | None = None,
) -> Tensor:
    """The norm of `x`, times the gate or its SiLU."""
    _check(x, weight, bias, backend, gate=gate)
    dtype = dtype or follow_autocast(x).dtype
    with without_autocast(x.device):
        return reference.norm(*_widened(x, weight, bias, gate), eps, rms, silu).to(dtype)


def _widened(x: Tensor, *others: Tensor | None) -> list:
    dtype = torch.promote_types(x.dtype, torch.float32)
    return [None if tensor is None else tensor.to(dtype) for tensor in (x, *others)]


def _check(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, backend: str | None, **maps: Tensor | None
) -> None:
    check_backend(backend)
    check_tensor("x", x)
    for name, tensor in {"weight": weight, "bias": bias, **maps}.items():
        if tensor is not None:
            check_tensor(name, tensor, x.shape if name in maps else x.shape[-1:], device=x.device)
