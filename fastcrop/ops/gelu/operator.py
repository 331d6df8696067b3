"""`bias_gelu` as a PyTorch operator, for float32 on a CPU."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fastcrop.ops.backends import Backends, check_backend, requested_backend
from fastcrop.ops.checks import check_tensor, once_per_signature
from fastcrop.ops.plain_form import takes_plain_form
from fastcrop.ops.registration import register_operator

backends = Backends("bias_gelu", cpu="fastcrop.ops.gelu.cpu", reference="fastcrop.ops.gelu.reference")


def has_gelu_kernel(x: Tensor, backend: str | None, least: int = 0) -> bool:
    plain = takes_plain_form(x, backend, least) or requested_backend(backend) == "triton"
    return not plain and x.is_cpu and x.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")


def bias_gelu(x: Tensor, bias: Tensor, *, backend: str | None = None) -> Tensor:
    """GELU(x + bias) in x's dtype, for x of (..., D) and a bias of (D,)."""
    _check_shapes(x, bias, backend)
    return _operator(x, bias, backend) if has_gelu_kernel(x, backend) else F.gelu(x + bias.to(x.dtype))


@once_per_signature
def _check_shapes(x: Tensor, bias: Tensor, backend: str | None) -> None:
    check_tensor("x", x)
    check_tensor("bias", bias, x.shape[-1:] or ("D",), device=x.device)
    check_backend(backend)


def _check_forward(x: Tensor, bias: Tensor, backend: str | None) -> None:
    _check_shapes(x, bias, backend)
    if x.dtype != torch.float32 or x.dim() == 0:
        raise TypeError(f"x must be float32 with at least one dimension, got {x.dtype} of {tuple(x.shape)}")


def _check_backward(x: Tensor, dy: Tensor, bias: Tensor, backend: str | None) -> None:
    _check_forward(x, bias, backend)
    check_tensor("dy", dy, x.shape, device=x.device)


def _empty_output(x: Tensor, *_: Any) -> Tensor:
    return x.new_empty(x.shape)


def _forward(x: Tensor, bias: Tensor, backend: str | None) -> Tensor:
    return backends.run("forward", backend if x.numel() else "reference", x, bias)


def _empty_gradients(x: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape), x.new_empty(x.shape[-1])


def _backward(x: Tensor, dy: Tensor, bias: Tensor, backend: str | None) -> tuple[Tensor, Tensor]:
    return backends.run("backward", backend if x.numel() else "reference", x, dy, bias)


def _save(ctx: Any, inputs: tuple[Any, ...], _: Tensor) -> None:
    *tensors, ctx.backend = inputs
    ctx.save_for_backward(*tensors)


def _differentiate(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
    x, bias = ctx.saved_tensors
    return *_backward_operator(x, dy, bias, ctx.backend), None


_operator = register_operator(
    "bias_gelu", _forward, _empty_output, _save, _differentiate, check=_check_forward
)
_backward_operator = register_operator(
    "bias_gelu_backward", _backward, _empty_gradients, check=_check_backward
)
