"""The fused norm as a PyTorch operator.

Backward keeps only what was normalised, and finds each row's mean and variance again as it reads the row.
A backend gets the operator's arguments, of any strides, and returns its results, with None for one that
the call does without.
"""

from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor

from fastcrop.ops.backends import Backends, check_backend
from fastcrop.ops.checks import FLOAT_DTYPES, check_tensor, once_per_signature
from fastcrop.ops.registration import register_operator
from fastcrop.reference.norm import residual_sum

backends = Backends(
    "norm",
    triton="fastcrop.ops.norm.triton",
    cpu="fastcrop.ops.norm.cpu",
    reference="fastcrop.ops.norm.reference",
)


@once_per_signature
def check_arguments(x: Tensor, *arguments: Any) -> None:
    residual, scale, weight, bias, gate, eps, _, _, merge, dtype, sum_dtype, backend = arguments
    check_tensor("x", x)
    shape, device = x.shape[1:] if merge else x.shape, x.device
    if len(shape) < (least := 1 if scale is None else 2):
        raise ValueError(f"x must have at least {least + merge} dimensions, got {tuple(x.shape)}")
    for name, tensor, sizes in (
        ("residual", residual, shape),
        ("scale", scale, shape[:1]),
        ("weight", weight, shape[-1:]),
        ("bias", bias, shape[-1:]),
        ("gate", gate, shape),
    ):
        if tensor is not None:
            check_tensor(name, tensor, sizes, device=device)
    if sum_dtype is None and not (residual is None and scale is None):
        raise ValueError("residual_dtype must be given with a residual or a scale")
    if not eps >= 0:
        raise ValueError(f"eps must not be negative, got {eps}")
    for name, kind in ("dtype", dtype), ("residual_dtype", sum_dtype):
        if kind is not None and kind not in FLOAT_DTYPES:
            raise TypeError(f"{name} must be float32, bfloat16, float16 or float64, got {kind}")
    check_backend(backend)


def check_scale(scale: object) -> None:
    if isinstance(scale, Tensor) and scale.requires_grad:
        raise ValueError("scale gets no gradient, so it must not require one")


def _empty_outputs(x: Tensor, *arguments: Any) -> tuple[Tensor, Tensor]:
    *_, merge, dtype, sum_dtype, _ = arguments
    shape = x.shape[1:] if merge else x.shape
    y, total = (x.new_empty(shape if kind else 0, dtype=kind) for kind in (dtype, sum_dtype))
    return y, total


def _forward(
    x: Tensor,
    residual: Tensor | None,
    scale: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    gate: Tensor | None,
    eps: float,
    rms: bool,
    silu: bool,
    merge: bool,
    dtype: torch.dtype | None,
    sum_dtype: torch.dtype | None,
    backend: str | None,
) -> tuple[Tensor, Tensor]:
    """The norm and the sum. One whose dtype is None is not computed, and comes back empty."""
    arguments = x, residual, scale, weight, bias, gate, eps, rms, silu, merge, dtype, sum_dtype
    y, total = backends.run("forward", backend if x.numel() else "reference", *arguments)
    return x.new_empty(0) if y is None else y, x.new_empty(0) if total is None else total


def _check_backward(x: Tensor, dy: Tensor, d_sum: Tensor | None, *arguments: Any) -> None:
    *inputs, x_dtype, residual_dtype, backend = arguments
    check_arguments(x, None, *inputs, False, residual_dtype, x_dtype, backend)
    for name, grad in ("dy", dy), ("d_sum", d_sum):
        if grad is not None:
            check_tensor(name, grad, x.shape, device=x.device)


def _empty_gradients(x: Tensor, *arguments: Any) -> list[Tensor]:
    *_, gate, _, _, _, x_dtype, residual_dtype, _ = arguments
    dtypes = x_dtype, residual_dtype, None if gate is None else gate.dtype
    d_parameters = x.new_empty(2, x.shape[-1], dtype=torch.promote_types(x.dtype, torch.float32))
    return [d_parameters, *(x.new_empty(x.shape, dtype=dtype) for dtype in dtypes if dtype)]


def _backward(
    x: Tensor,
    dy: Tensor,
    d_sum: Tensor | None,
    scale: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    gate: Tensor | None,
    eps: float,
    rms: bool,
    silu: bool,
    x_dtype: torch.dtype,
    residual_dtype: torch.dtype | None,
    backend: str | None,
) -> list[Tensor]:
    """The gradients of the weight and bias (stacked), of x and, if wanted, of the residual and the gate.

    Here `x` is what forward normalised. Without a `residual_dtype`, the residual shares x's gradient.
    """
    arguments = x, dy, d_sum, scale, weight, bias, gate, eps, rms, silu, x_dtype, residual_dtype
    grads = backends.run("backward", backend if x.numel() else "reference", *arguments)
    return [grad for grad in grads if grad is not None]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    x, residual, scale, weight, bias, gate, *ctx.options, merge, dtype, sum_dtype, ctx.backend = inputs
    check_scale(scale)
    if not (dtype and sum_dtype):
        ctx.mark_non_differentiable(output[1] if dtype else output[0])
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(None if not dtype else output[1] if sum_dtype else x, scale, weight, bias, gate)
    ctx.planes, ctx.saved_planes = x.shape if merge else None, merge and not sum_dtype
    ctx.x_dtype = x.dtype
    shares_gradient = residual is None or (scale is None and residual.dtype == x.dtype)
    ctx.residual_dtype = None if shares_gradient else residual.dtype


def _differentiate(ctx: Any, dy: Tensor | None, d_sum: Tensor | None) -> tuple[Tensor | None, ...]:
    """Autograd casts each gradient to its input's dtype."""
    x, scale, *inputs = ctx.saved_tensors
    if dy is not None:
        x = x.sum(0) if ctx.saved_planes else x
        d_parameters, dx, *others = _backward_operator(
            x, dy, d_sum, scale, *inputs, *ctx.options, ctx.x_dtype, ctx.residual_dtype, ctx.backend
        )
        rest = others[0] if ctx.residual_dtype else dx, None, *d_parameters.unbind(), *others[-1:]
    elif d_sum is not None:
        dx, rest = residual_sum(d_sum, None, scale), (d_sum,)
    else:
        return (None,) * len(ctx.needs_input_grad)
    grads = zip_longest(ctx.needs_input_grad, (dx.expand(ctx.planes) if ctx.planes else dx, *rest))
    return tuple(grad if needed else None for needed, grad in grads)


operator = register_operator("norm", _forward, _empty_outputs, _save, _differentiate, check=check_arguments)
_backward_operator = register_operator("norm_backward", _backward, _empty_gradients, check=_check_backward)
