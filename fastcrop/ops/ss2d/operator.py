"""`fastcrop.ss2d` as a PyTorch operator.

A backend gets contiguous tensors, with `parameters` (dt_weight, dt_bias, A_logs and Ds) in at least fp32:

    forward(x, x_proj_weight, parameters, training, merge) returns y and what it keeps for backward. Unless
        asked to merge, y has a first dimension of planes, which add up to the output.
    backward(x, x_proj_weight, parameters, kept, dy) returns the six gradients.

`Kept` describes the rest. Only Triton's tuned kernels keep states; without them, backward recomputes.
"""

from typing import Any

import torch
from torch import Tensor

from fastcrop.ops.autocast import dense, follow_autocast
from fastcrop.ops.backends import Backends, check_backend, requested_backend
from fastcrop.ops.checks import are_tensors, check_states, check_tensor, once_per_signature
from fastcrop.ops.registration import register_operator
from fastcrop.triton_kernels.selective_scan.arguments import TUNED_STATES
from fastcrop.triton_kernels.ss2d.arguments import (
    Kept,
    Shape,
    kept_states,
    output_dtype,
    padded_width,
)

backends = Backends(
    "ss2d",
    triton="fastcrop.triton_kernels.dispatch.ss2d",
    cuda="fastcrop.ops.ss2d.cuda",
    cpu="fastcrop.ops.ss2d.cpu",
    reference="fastcrop.ops.ss2d.reference",
)


def ss2d(
    x: Tensor,
    x_proj_weight: Tensor,
    dt_projs_weight: Tensor,
    dt_projs_bias: Tensor,
    A_logs: Tensor,
    Ds: Tensor,
    *,
    backend: str | None = None,
) -> Tensor:
    """Scan a map by rows and by columns, both ways, and add the four results.

    Parameters are shaped as in VMamba's checkpoints, for D channels, step rank R and N states.

    Args:
        x: (batch, H, W, D), of any strides.
        x_proj_weight: (4, R + 2N, D).
        dt_projs_weight: (4, D, R).
        dt_projs_bias: (4, D).
        A_logs: (4D, N), with N from 1 to 256.
        Ds: (4D,).
        backend: "triton", "cuda", "cpu" or "reference"; by default it follows x's device.

    Returns:
        (batch, H, W, D) in x's dtype, but float32 for float16, whose range the sum can exceed.
    """
    return _call(x, (x_proj_weight, dt_projs_weight, dt_projs_bias, A_logs, Ds), backend, merge=True)


def ss2d_planes(x: Tensor, *parameters: Tensor, backend: str | None = None) -> Tensor:
    """`ss2d` as (planes, batch, H, W, D), for a kernel that adds the planes up as it reads them.

    Backward takes the first plane's gradient for all, so the caller must do nothing else with them.
    """
    if torch.compiler.is_compiling():  # the number of planes is known only when the kernels are chosen
        return _call(x, parameters, backend, merge=True)[None]
    return _call(x, parameters, backend, merge=False)


def _call(x: Tensor, parameters: tuple[Tensor, ...], backend: str | None, merge: bool) -> Tensor:
    if not are_tensors(x, *parameters) or x.layout != torch.strided:
        _check_arguments(x, *parameters)  # otherwise left to the operator, where exported graphs start
    check_backend(backend)
    x = follow_autocast(x).contiguous()
    return _operator(x, *parameters, backend, _states_to_keep(x, parameters, backend), merge)[0]


def _states_to_keep(x: Tensor, parameters: tuple[Tensor, ...], backend: str | None) -> str:
    """A compiled graph fixes its shapes before the kernels are chosen, so it reserves room for states."""
    if not torch.is_grad_enabled():
        return "none"
    if not torch.compiler.is_compiling():
        return "any" if torch._C._any_requires_grad(x, *parameters) else "none"
    if not any(tensor.requires_grad for tensor in (x, *parameters)):
        return "none"
    on_triton = (requested_backend(backend) or ("triton" if x.is_cuda else None)) == "triton"
    A_logs = parameters[3]
    return "reserved" if on_triton and A_logs.dim() == 2 and A_logs.shape[1] in TUNED_STATES else "none"


@once_per_signature
def _check_arguments(
    x: Tensor, x_proj_weight: Tensor, dt_weight: Tensor, dt_bias: Tensor, A_logs: Tensor, Ds: Tensor
) -> None:
    check_tensor("x", x, ("batch", "H", "W", "D"))
    channels, device = x.shape[-1], x.device
    check_tensor("dt_projs_weight", dt_weight, (4, channels, "R"), device=device)
    check_tensor("A_logs", A_logs, (4 * channels, "N"), device=device)
    rank, states = dt_weight.shape[-1], check_states("A_logs", A_logs)
    if rank < 1:
        raise ValueError("dt_projs_weight must have a rank (its last size) of at least 1, got 0")
    check_tensor("x_proj_weight", x_proj_weight, (4, rank + 2 * states, channels), device=device)
    check_tensor("dt_projs_bias", dt_bias, (4, channels), device=device)
    check_tensor("Ds", Ds, (4 * channels,), device=device)


def _widened(x: Tensor, *parameters: Tensor) -> list[Tensor]:
    dtype = torch.float64 if x.dtype == torch.float64 else torch.float32
    return [dense(parameter, dtype) for parameter in parameters]


def _shape(
    x: Tensor, x_proj_weight: Tensor, dt_weight: Tensor, _: Tensor, A_logs: Tensor, __: Tensor
) -> Shape:
    width = padded_width(x_proj_weight.shape[1], x.dtype)
    return Shape._make((*x.shape, dt_weight.shape[2], A_logs.shape[1], width))


def _empty_outputs(
    x: Tensor,
    x_proj_weight: Tensor,
    dt_weight: Tensor,
    dt_bias: Tensor,
    A_logs: Tensor,
    Ds: Tensor,
    _: str | None,
    keep: str = "none",
    merge: bool = True,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    tensors = x, x_proj_weight, dt_weight, dt_bias, A_logs, Ds
    _check_arguments(*tensors)
    shape = _shape(*tensors)
    return (
        x.new_empty(x.shape if merge else (1, *x.shape), dtype=output_dtype(x.dtype)),
        x.new_empty((*x.shape[:3], 4, shape.P)),
        x.new_empty((4 * shape.P, shape.D)),
        x.new_empty(kept_states(shape, x.dtype) if keep == "reserved" else 0, dtype=torch.float32),
    )


@backends.through_cpu
def _forward(
    x: Tensor,
    x_proj_weight: Tensor,
    dt_weight: Tensor,
    dt_bias: Tensor,
    A_logs: Tensor,
    Ds: Tensor,
    backend: str | None,
    keep: str = "none",
    merge: bool = True,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    tensors = x, x_proj_weight, dt_weight, dt_bias, A_logs, Ds
    _check_arguments(*tensors)
    if x.numel() == 0:
        y, projection, matrix, states = _empty_outputs(*tensors, backend, keep, merge)
        return y, projection.zero_(), matrix.zero_(), states
    parameters = _widened(x, dt_weight, dt_bias, A_logs, Ds)
    y, (projection, matrix, states) = backends.run(
        "forward", backend, x.contiguous(), x_proj_weight.contiguous(), parameters, keep != "none", merge
    )
    if keep == "reserved" and not states.numel():
        # Backward makes the same choice of kernels. If it were forced to another, the result must not pass.
        states = states.new_full((kept_states(_shape(*tensors), x.dtype),), torch.nan)
    return y, projection, matrix, states


def _empty_gradients(dy: Tensor, kept: list[Tensor], inputs: list[Tensor], *_: Any) -> list[Tensor]:
    return [tensor.new_empty(tensor.shape) for tensor in inputs]


def _check_backward(dy: Tensor, kept: list[Tensor], inputs: list[Tensor], _: str | None) -> None:
    _check_arguments(*inputs)
    x, shape, (projection, matrix, states) = inputs[0], _shape(*inputs), kept
    check_tensor("dy", dy, x.shape, device=x.device, dtype=output_dtype(x.dtype))
    check_tensor("projection", projection, (*x.shape[:3], 4, shape.P), device=x.device, dtype=x.dtype)
    check_tensor("matrix", matrix, (4 * shape.P, shape.D), device=x.device, dtype=x.dtype)
    if states.numel():
        check_tensor("states", states, (kept_states(shape, x.dtype),), device=x.device, dtype=torch.float32)


@backends.through_cpu
def _backward(dy: Tensor, kept: list[Tensor], inputs: list[Tensor], backend: str | None) -> list[Tensor]:
    x, x_proj_weight, *parameters = inputs
    if x.numel() == 0:
        return [grad.zero_() for grad in _empty_gradients(dy, kept, inputs)]
    grads = backends.run(
        "backward",
        backend,
        x.contiguous(),
        x_proj_weight.contiguous(),
        _widened(x, *parameters),
        Kept._make([tensor.contiguous() for tensor in kept]),
        dy.contiguous(),
    )
    return [dense(grad, tensor.dtype) for grad, tensor in zip(grads, inputs, strict=True)]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.backend, ctx.options = inputs[6], len(inputs) - 6
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*output[1:], *inputs[:6])


def _differentiate(ctx: Any, dy: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
    if dy is None:
        return (None,) * (6 + ctx.options)
    saved = list(ctx.saved_tensors)
    dy = dy[0] if dy.dim() == 5 else dy  # planes share one gradient
    return *_backward_operator(dy, saved[:3], saved[3:], ctx.backend), *(None,) * ctx.options


_operator = register_operator("ss2d", _forward, _empty_outputs, _save, _differentiate)
_backward_operator = register_operator("ss2d_backward", _backward, _empty_gradients, check=_check_backward)
