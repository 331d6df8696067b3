"""`fastcrop.ss2d` as a PyTorch operator.

The first projection is pointwise, so it is one matrix product on the unscanned map, made here for
every backend. A backend scans: it gets contiguous tensors, `x` and the projection in x's dtype and
the parameters in at least fp32. Only the projection is kept for backward; states are recomputed.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fastcrop.ops.autocast import dense, follow_autocast, without_autocast
from fastcrop.ops.backends import Backends, check_backend
from fastcrop.ops.checks import check_states, check_tensor
from fastcrop.ops.registration import register_operator

backends = Backends(
    "ss2d",
    triton="fastcrop.triton_kernels.ss2d.launch",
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
    parameters = x_proj_weight, dt_projs_weight, dt_projs_bias, A_logs, Ds
    check_tensor("x", x)
    if not all(isinstance(parameter, Tensor) for parameter in parameters):
        _check_arguments(x, *parameters)  # otherwise left to the operator, where exported graphs start
    check_backend(backend)
    return _operator(follow_autocast(x).contiguous(), *parameters, backend)[0]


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


def _padded_width(x: Tensor, x_proj_weight: Tensor) -> int:
    """Numbers in one direction's projection of a pixel, padded in 16 bits as tensor cores need."""
    unit = 8 if x.element_size() == 2 else 1
    return (x_proj_weight.shape[1] + unit - 1) // unit * unit


def _projection_matrix(x: Tensor, x_proj_weight: Tensor) -> Tensor:
    matrix = x_proj_weight.to(x.dtype)
    if padding := _padded_width(x, x_proj_weight) - matrix.shape[1]:
        matrix = F.pad(matrix, (0, 0, 0, padding))
    return matrix.flatten(0, 1)


def _widened(x: Tensor, *parameters: Tensor) -> list[Tensor]:
    dtype = torch.promote_types(x.dtype, torch.float32)
    return [dense(parameter, dtype) for parameter in parameters]


def _output_dtype(x: Tensor) -> torch.dtype:
    return torch.float32 if x.dtype == torch.float16 else x.dtype


def _projection_shape(x: Tensor, x_proj_weight: Tensor) -> tuple[int, ...]:
    return *x.shape[:3], 4, _padded_width(x, x_proj_weight)


def _empty_outputs(*arguments: Any) -> tuple[Tensor, Tensor]:
    x, x_proj_weight, *parameters, _ = arguments
    _check_arguments(x, x_proj_weight, *parameters)
    return x.new_empty(x.shape, dtype=_output_dtype(x)), x.new_empty(_projection_shape(x, x_proj_weight))


def _forward(
    x: Tensor,
    x_proj_weight: Tensor,
    dt_weight: Tensor,
    dt_bias: Tensor,
    A_logs: Tensor,
    Ds: Tensor,
    backend: str | None,
) -> tuple[Tensor, Tensor]:
    y, projection = _empty_outputs(x, x_proj_weight, dt_weight, dt_bias, A_logs, Ds, backend)
    if x.numel() == 0:
        return y, projection.zero_()
    x = x.contiguous()
    torch.mm(x.flatten(0, 2), _projection_matrix(x, x_proj_weight).T, out=projection.flatten(0, 2).flatten(1))
    backends.run("forward", backend, x, projection, *_widened(x, dt_weight, dt_bias, A_logs, Ds), y)
    return y, projection


def _empty_gradients(dy: Tensor, projection: Tensor, inputs: list[Tensor], *_: Any) -> list[Tensor]:
    return [tensor.new_empty(tensor.shape) for tensor in inputs]


def _backward(dy: Tensor, projection: Tensor, inputs: list[Tensor], backend: str | None) -> list[Tensor]:
    x, x_proj_weight, *parameters = inputs
    _check_arguments(*inputs)
    check_tensor("dy", dy, x.shape, device=x.device, dtype=_output_dtype(x))
    check_tensor(
        "projection", projection, _projection_shape(x, x_proj_weight), device=x.device, dtype=x.dtype
    )
    if x.numel() == 0:
        return [grad.zero_() for grad in _empty_gradients(dy, projection, inputs)]
    x = x.contiguous()
    dx, d_projection, *d_parameters = backends.run(
        "backward", backend, x, projection.contiguous(), *_widened(x, *parameters), dy.contiguous()
    )
    d_projection = d_projection.flatten(0, 2).flatten(1)
    with without_autocast(x.device):
        dx.view(-1, x.shape[-1]).addmm_(d_projection, _projection_matrix(x, x_proj_weight))
        d_matrix = (d_projection.T @ x.flatten(0, 2)).unflatten(0, (4, -1))
    grads = dx, d_matrix[:, : x_proj_weight.shape[1]], *d_parameters
    return [dense(grad, tensor.dtype) for grad, tensor in zip(grads, inputs, strict=True)]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    *tensors, ctx.backend = inputs
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(output[1], *tensors)


def _differentiate(ctx: Any, dy: Tensor | None, _: Tensor | None) -> tuple[Tensor | None, ...]:
    projection, *inputs = ctx.saved_tensors
    if dy is None:
        return (None,) * (len(inputs) + 1)
    return *_backward_operator(dy, projection, inputs, ctx.backend), None


_operator = register_operator("ss2d", _forward, _empty_outputs, _save, _differentiate)
_backward_operator = register_operator("ss2d_backward", _backward, _empty_gradients)
