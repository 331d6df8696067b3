"""`mamba_ssm.ops.triton.layer_norm`, of mamba_ssm 2.x."""

from typing import Any

import torch
from torch import Tensor, nn

from fastcrop.nn.tracing import traced_as
from fastcrop.ops.norm import add_norm, norm


@traced_as("LayerNormFn")
def layer_norm_fn(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None = None,
    x1: Tensor | None = None,
    weight1: Tensor | None = None,
    bias1: Tensor | None = None,
    eps: float = 1e-6,
    dropout_p: float = 0.0,
    rowscale: Tensor | None = None,
    prenorm: bool = False,
    residual_in_fp32: bool = False,
    is_rms_norm: bool = False,
    return_dropout_mask: bool = False,
) -> Any:
    """The norm of `dropout(rowscale x) + dropout(x1) + residual`, in x's dtype.

    Returns that; then its twin with `weight1` and `bias1`, if they are given; the sum, with `prenorm`;
    and the two dropout masks, if asked. The sum has the residual's dtype where there is a residual.
    """
    dtype, wide = x.dtype, torch.promote_types(x.dtype, torch.float32)
    sum_dtype = residual.dtype if residual is not None else wide if residual_in_fp32 else dtype
    if rowscale is not None:
        x = x.to(wide) * rowscale.reshape(*x.shape[:-1], 1)
    x, mask = _dropout(x, dropout_p, wide)
    mask1 = None
    if x1 is not None:
        x1, mask1 = _dropout(x1, dropout_p, wide)
        x = x.to(wide) + x1
    options: dict[str, Any] = {"eps": eps, "rms": is_rms_norm, "dtype": dtype}
    y, total = add_norm(x, residual, weight, bias, residual_dtype=sum_dtype, **options)
    results: list[Tensor | None] = [y]
    if weight1 is not None:
        results.append(norm(total, weight1, bias1, **options))
    if prenorm:
        results.append(total)
    if return_dropout_mask:
        results += mask, mask1
    return y if len(results) == 1 else tuple(results)


def _dropout(x: Tensor, p: float, dtype: torch.dtype) -> tuple[Tensor, Tensor | None]:
    return torch.native_dropout(x.to(dtype), p, True) if p else (x, None)


def rms_norm_fn(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None = None,
    x1: Tensor | None = None,
    weight1: Tensor | None = None,
    bias1: Tensor | None = None,
    eps: float = 1e-6,
    dropout_p: float = 0.0,
    rowscale: Tensor | None = None,
    prenorm: bool = False,
    residual_in_fp32: bool = False,
    return_dropout_mask: bool = False,
) -> Any:
    tensors = x, weight, bias, residual, x1, weight1, bias1
    return layer_norm_fn(
        *tensors, eps, dropout_p, rowscale, prenorm, residual_in_fp32, True, return_dropout_mask
    )


class RMSNorm(nn.Module):
    bias: Tensor | None

    def __init__(
        self,
        hidden_size: int,
        eps: float = 1e-5,
        dropout_p: float = 0.0,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.eps = eps
        self.drop = nn.Dropout(dropout_p) if dropout_p else None
        self.weight = nn.Parameter(torch.ones(hidden_size, device=device, dtype=dtype))
        self.register_parameter("bias", None)

    def reset_parameters(self) -> None:
        nn.init.ones_(self.weight)

    def forward(
        self, x: Tensor, residual: Tensor | None = None, prenorm: bool = False, residual_in_fp32: bool = False
    ) -> Any:
        return rms_norm_fn(
            x,
            self.weight,
            self.bias,
            residual,
            eps=self.eps,
            dropout_p=self.drop.p if self.drop and self.training else 0.0,
            prenorm=prenorm,
            residual_in_fp32=residual_in_fp32,
        )
