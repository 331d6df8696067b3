"""The depthwise convolutions as one PyTorch operator, on a map or on sequences.

Only the inputs are kept for backward, which convolves them again to find SiLU's slope. A backend fills
the result that it is given, and in backward returns the weight's and the bias's gradients, end to end.
"""

from typing import Any

import torch
from torch import Tensor

from fastcrop.ops.backends import Backends, check_backend, requested_backend
from fastcrop.ops.checks import check_tensor, once_per_signature
from fastcrop.ops.convolution.geometry import empty_result
from fastcrop.ops.registration import register_operator

backends = Backends(
    "depthwise_conv",
    triton="fastcrop.ops.convolution.triton",
    cpu="fastcrop.ops.convolution.cpu",
    reference="fastcrop.ops.convolution.reference",
)


@once_per_signature
def check_arguments(x: Tensor, weight: Tensor, bias: Tensor | None, _: bool, backend: str | None) -> None:
    if x.dim() == 4:
        check_tensor("x", x)
        check_tensor("weight", weight, (x.shape[3], 1, 3, 3), device=x.device)
    else:
        check_tensor("x", x, ("batch", "D", "L"))
        check_tensor("weight", weight, (x.shape[1], "width"), device=x.device)
        if weight.shape[1] < 1:
            raise ValueError("weight must have a width (its last size) of at least 1, got 0")
    if bias is not None:
        check_tensor("bias", bias, weight.shape[:1], device=x.device)
    check_backend(backend)


def check_backward(x: Tensor, dy: Tensor, *arguments: Any) -> None:
    check_arguments(x, *arguments)
    check_tensor("dy", dy, x.shape, device=x.device)


def _able(backend: str | None, weight: Tensor) -> str | None:
    has_kernel = weight.dim() == 4 or 2 <= weight.shape[1] <= 4
    return backend if has_kernel and requested_backend(backend) != "cuda" else "reference"


def _empty_output(x: Tensor, *_: Any) -> Tensor:
    return empty_result(x, x.dtype)


def _forward(x: Tensor, weight: Tensor, bias: Tensor | None, silu: bool, backend: str | None) -> Tensor:
    y = _empty_output(x)
    if x.numel():
        backends.run("forward", _able(backend, weight), x, weight, bias, silu, y)
    return y


def _empty_gradients(x: Tensor, dy: Tensor, weight: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    dtype = torch.promote_types(x.dtype, torch.float32)
    return _empty_output(x), x.new_empty(weight.numel() + weight.shape[0], dtype=dtype)


def _backward(
    x: Tensor, dy: Tensor, weight: Tensor, bias: Tensor | None, silu: bool, backend: str | None
) -> tuple[Tensor, Tensor]:
    if x.numel() == 0:
        dx, d_parameters = _empty_gradients(x, dy, weight)
        return dx, d_parameters.zero_()
    dx = _empty_output(x)
    return dx, backends.run("backward", _able(backend, weight), x, dy, weight, bias, silu, dx)


def gradients(x: Tensor, dy: Tensor, weight: Tensor, *arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    """Of x, the weight and the bias; the last two in at least float32."""
    dx, d_parameters = _backward_operator(x, dy, weight, *arguments)
    d_weight, d_bias = d_parameters.split_with_sizes([weight.numel(), weight.shape[0]])
    return dx, d_weight.view(weight.shape), d_bias


def _save(ctx: Any, inputs: tuple[Any, ...], _: Tensor) -> None:
    *tensors, ctx.silu, ctx.backend = inputs
    ctx.save_for_backward(*tensors)


def _differentiate(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
    x, weight, bias = ctx.saved_tensors
    dx, d_weight, d_bias = gradients(x, dy, weight, bias, ctx.silu, ctx.backend)
    return dx, d_weight, None if bias is None else d_bias, None, None


operator = register_operator(
    "depthwise_conv", _forward, _empty_output, _save, _differentiate, check=check_arguments
)
_backward_operator = register_operator(
    "depthwise_conv_backward", _backward, _empty_gradients, check=check_backward
)
