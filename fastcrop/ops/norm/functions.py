"""`add_norm`, `norm` and `add_branch`: three uses of one operator."""

from typing import Any

import torch
from torch import Tensor

from fastcrop.ops.checks import check_tensor
from fastcrop.ops.norm.operator import check_arguments, check_scale, operator
from fastcrop.ops.norm.reference import plain_form
from fastcrop.ops.plain_form import autocast_dtype, takes_plain_form

WIDEST = 4096  # of the rows that a GPU's registers hold
LEAST_ON_CPU = 2**19  # numbers; below it PyTorch's own operators take less time than the call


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
    check_tensor("x", x)
    sum_dtype = residual_dtype or (residual if isinstance(residual, Tensor) else x).dtype
    if residual is None and scale is None and sum_dtype == x.dtype:
        return norm(x, weight, bias, eps=eps, rms=rms, dtype=dtype, backend=backend), x
    options = float(eps), bool(rms), False, False, dtype or autocast_dtype(x), sum_dtype
    return _run(x, residual, scale, weight, bias, None, *options, backend=backend)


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
    check_tensor("x", x)
    if merge and x.shape[:1] == (1,):
        x, merge = x.squeeze(0), False
    sum_dtype = x.dtype if merge and torch.is_grad_enabled() else None  # backward reads one plane, not all
    options = float(eps), bool(rms), bool(silu), bool(merge), dtype or autocast_dtype(x), sum_dtype
    return _run(x, None, None, weight, bias, gate, *options, backend=backend)[0]


def add_branch(
    x: Tensor, residual: Tensor, scale: Tensor | None, dtype: torch.dtype, backend: str | None = None
) -> Tensor:
    """The sum of `add_norm` alone, in `dtype`, for where a residual stream ends."""
    options = 0.0, False, False, False, None, dtype
    return _run(x, residual, scale, None, None, None, *options, backend=backend)[1]


def _run(x: Tensor, *arguments: Any, backend: str | None) -> tuple[Tensor, Tensor]:
    check_arguments(x, *arguments, backend)
    if takes_plain_form(x, backend, LEAST_ON_CPU) or x.shape[-1] > WIDEST:
        check_scale(arguments[1])
        return plain_form(x, *arguments)
    return operator(x, *arguments, backend)
