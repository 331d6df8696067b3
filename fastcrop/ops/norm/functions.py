"""`add_norm` and `norm`, two uses of one operator."""

from typing import Any

import torch
from torch import Tensor

from fastcrop.ops.autocast import is_autocast_enabled
from fastcrop.ops.norm.operator import check_arguments, operator
from fastcrop.ops.norm.reference import plain_form
from fastcrop.ops.plain_form import takes_plain_form

WIDEST = 8192  # of the rows that a GPU's registers hold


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
    """Add a branch to the residual stream, and normalise the sum over its last dimension.

    Args:
        x: (batch, ..., D), the branch.
        residual: shaped like x, or None where the stream starts.
        weight, bias: (D,).
        scale: (batch,), each sample's factor on x, as in stochastic depth. It gets no gradient.
        rms: RMSNorm in place of LayerNorm.
        dtype: of the norm; by default autocast's, or else x's.
        residual_dtype: of the sum; by default the residual's, or else x's.
        backend: "triton" or "cpu"; "reference" and "cuda" leave the work to PyTorch.

    Returns:
        The norm of `residual + scale * x`, and that sum.
    """
    sum_dtype = residual_dtype or getattr(x if residual is None else residual, "dtype", None)
    if residual is None and scale is None and sum_dtype == getattr(x, "dtype", None):
        return norm(x, weight, bias, eps=eps, rms=rms, dtype=dtype, backend=backend), x
    return _run(x, residual, scale, weight, bias, None, eps, rms, False, False, dtype, sum_dtype, backend)


def norm(
    x: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    gate: Tensor | None = None,
    silu: bool = True,
    merge: bool = False,
    eps: float = 1e-5,
    rms: bool = False,
    dtype: torch.dtype | None = None,
    backend: str | None = None,
) -> Tensor:
    """Normalise x over its last dimension, and multiply it by a gate.

    Args:
        x: (..., D).
        gate: shaped like the result.
        silu: whether the gate passes through SiLU.
        merge: add x up over its first dimension before the norm, as the planes of a scan's directions are.

    The other arguments are those of `add_norm`.
    """
    if merge and x.shape[0] == 1:
        x, merge = x.squeeze(0), False
    sum_dtype = x.dtype if merge and torch.is_grad_enabled() else None  # backward reads one plane, not all
    return _run(x, None, None, weight, bias, gate, eps, rms, silu, merge, dtype, sum_dtype, backend)[0]


def _run(x: Tensor, *arguments: Any) -> tuple[Tensor, Tensor]:
    *tensors, eps, rms, silu, merge, dtype, sum_dtype, backend = arguments
    options = float(eps), bool(rms), bool(silu), bool(merge)
    check_arguments(x, *tensors, *options, dtype, sum_dtype, backend)
    if dtype is None:
        follows = x.dtype != torch.float64 and is_autocast_enabled(kind := x.device.type)
        dtype = torch.get_autocast_dtype(kind) if follows else x.dtype
    if takes_plain_form(x, backend) or x.shape[-1] > WIDEST:
        return plain_form(x, *tensors, *options, dtype, sum_dtype)
    return operator(x, *tensors, *options, dtype, sum_dtype, backend)
