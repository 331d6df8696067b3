"""`fastcrop.selective_scan` as a PyTorch operator.

A backend is called with u, which picks it, and then the whole `Scan`:

    forward(u, scan, softplus, y, last_state, checkpoints) fills the three contiguous outputs. y has
        u's dtype or fp32. `checkpoints` is flat; see triton_kernels/selective_scan/arguments.py.
    backward(u, scan, softplus, dy, d_last_state, checkpoints) returns a `Scan` of gradients, in any
        float dtype. dy has y's dtype and unit stride along L; d_last_state is contiguous, or None.
"""

from typing import Any

import torch
from torch import Tensor

from fastcrop.ops.autocast import dense, without_autocast
from fastcrop.ops.backends import BackendError, Backends, check_backend, requested_backend
from fastcrop.ops.checks import check_tensor
from fastcrop.ops.registration import register_operator
from fastcrop.ops.selective_scan.arguments import (
    Scan,
    along_length,
    check,
    for_backend,
    is_registered_form,
    state_dtype,
    with_common_groups,
)
from fastcrop.reference.selective_scan import selective_scan as reference_scan
from fastcrop.triton_kernels.selective_scan.arguments import PLANES, TUNED_STATES, plane_size

backends = Backends(
    "selective_scan",
    triton="fastcrop.triton_kernels.dispatch.selective_scan",
    cuda="fastcrop.ops.selective_scan.cuda",
    cpu="fastcrop.ops.selective_scan.cpu",
    reference="fastcrop.ops.selective_scan.reference",
)


def selective_scan(
    u: Tensor,
    delta: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    z: Tensor | None = None,
    delta_bias: Tensor | None = None,
    delta_softplus: bool = False,
    return_last_state: bool = False,
    *,
    fp32_output: bool = False,
    backend: str | None = None,
) -> Any:
    """Mamba's selective scan, with the arguments of mamba_ssm's `selective_scan_fn`.

        dt = delta + delta_bias, through softplus if asked
        h  = exp(dt A) h + dt B u
        y  = sum over states of C h + D u, times silu(z) if z is given

    The state is fp32 whatever the inputs are, and autocast casts nothing.

    Args:
        u, delta, z: (batch, dim, L). Every tensor may have any strides.
        A: (dim, N), with N from 1 to 256. A complex A takes the reference backend.
        B, C: (batch, N, L); or (batch, groups, N, L), each group serving a run of channels; or (dim, N).
        D, delta_bias: (dim,).
        fp32_output: return y in fp32 for 16-bit u, whose range it may exceed.
        backend: "triton", "cuda", "cpu" or "reference"; by default it follows u's device.

    Returns:
        y like u or, with `return_last_state`, y and the last state, (batch, dim, N) in fp32.
    """
    scan = Scan(u, delta, A, B, C, D, z, delta_bias)
    check(scan)
    check_backend(backend)
    if A.is_complex():
        if (asked := requested_backend(backend)) not in (None, "reference"):
            raise BackendError(f"backend {asked!r} does not take a complex A; use backend='reference'")
        with without_autocast(u.device):
            y, last_state = reference_scan(*scan, delta_softplus)
        y = y.to(_output_dtype(u, fp32_output))
    else:
        training = torch.is_grad_enabled() and any([t is not None and t.requires_grad for t in scan])
        options = bool(delta_softplus), bool(fp32_output), backend, training and keeps_states(scan, backend)
        y, last_state, _ = _operator(*with_common_groups(scan), *options)
    return (y, last_state) if return_last_state else y


def keeps_states(scan: Scan, backend: str | None = None) -> bool:
    """Whether a forward pass that backward will follow should save every plane of checkpoints."""
    if scan.A.shape[1] not in TUNED_STATES:
        return False
    asked = requested_backend(backend)
    return asked == "triton" if asked else scan.u.is_cuda


def checkpoints_size(scan: Scan, keep_states: bool) -> int:
    batch, dim, length = scan.u.shape
    return (PLANES if keep_states else 1) * plane_size(batch, dim, length, scan.A.shape[1])


def _output_dtype(u: Tensor, fp32_output: bool) -> torch.dtype:
    return state_dtype(u) if fp32_output else u.dtype


def _check_registered_form(*arguments: Any) -> None:
    """Exported graphs and the drop-ins start at the registered operators."""
    scan = Scan._make(arguments[:8])
    check(scan)
    if not is_registered_form(scan):
        check_tensor("A", scan.A)
        check_tensor("B", scan.B, ("batch", "groups", "N", "L"))
        check_tensor("C", scan.C, scan.B.shape)


def _empty_outputs(scan: Scan, fp32_output: bool, keep_states: bool) -> tuple[Tensor, Tensor, Tensor]:
    u, wide = scan.u, state_dtype(scan.u)
    batch, dim, length = u.shape
    return (
        u.new_empty(batch, dim, length, dtype=wide if fp32_output else u.dtype),
        u.new_empty(batch, dim, scan.A.shape[1], dtype=wide),
        # Flat, or torch.export would fix whether there is one chunk or several.
        u.new_empty(checkpoints_size(scan, keep_states), dtype=wide),
    )


def _fake_outputs(*arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    _check_registered_form(*arguments)
    _, fp32_output, _, *keep_states = arguments[8:]  # the dispatcher leaves out an argument at its default
    return _empty_outputs(Scan._make(arguments[:8]), fp32_output, any(keep_states))


@backends.through_cpu
def _forward(
    u: Tensor,
    delta: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None,
    z: Tensor | None,
    delta_bias: Tensor | None,
    softplus: bool,
    fp32_output: bool,
    backend: str | None,
    keep_states: bool = False,
) -> tuple[Tensor, Tensor, Tensor]:
    given = Scan(u, delta, A, B, C, D, z, delta_bias)
    y, last_state, checkpoints = _empty_outputs(given, fp32_output, keep_states)
    if u.numel() == 0:
        return y, last_state.zero_(), checkpoints
    scan = for_backend(given)
    result = y if y.dtype in (scan.u.dtype, torch.float32) else torch.empty_like(y, dtype=scan.u.dtype)
    backends.run("forward", backend, scan.u, scan, softplus, result, last_state, checkpoints)
    return y if result is y else y.copy_(result), last_state, checkpoints


def _empty_gradients(inputs: list[Tensor | None], *_: Any) -> list[Tensor]:
    return [tensor.new_empty(tensor.shape) for tensor in inputs if tensor is not None]


def _check_backward(
    inputs: list[Tensor | None], dy: Tensor, d_last_state: Tensor | None, checkpoints: Tensor, *_: Any
) -> None:
    _check_registered_form(*inputs)
    scan = Scan._make(inputs)
    u, wide = scan.u, state_dtype(scan.u)
    check_tensor("dy", dy, u.shape, device=u.device)
    size = checkpoints_size(scan, keep_states=checkpoints.numel() > checkpoints_size(scan, False))
    check_tensor("checkpoints", checkpoints, (size,), device=u.device, dtype=wide)
    if d_last_state is not None:
        check_tensor("d_last_state", d_last_state, (len(u), *scan.A.shape), device=u.device, dtype=wide)


@backends.through_cpu
def _backward(
    inputs: list[Tensor | None],
    dy: Tensor,
    d_last_state: Tensor | None,
    checkpoints: Tensor,
    softplus: bool,
    backend: str | None,
) -> list[Tensor]:
    """The gradients of the inputs that are not None."""
    if dy.numel() == 0:
        return [grad.zero_() for grad in _empty_gradients(inputs)]
    scan = for_backend(Scan._make(inputs))
    dy = along_length(dy, dy.dtype if dy.dtype == scan.u.dtype else scan.A.dtype)
    d_last_state = None if d_last_state is None else d_last_state.contiguous()
    grads = backends.run(
        "backward", backend, scan.u, scan, softplus, dy, d_last_state, checkpoints.contiguous()
    )
    return [dense(grad, t.dtype) for grad, t in zip(grads, inputs, strict=True) if t is not None]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor, Tensor]) -> None:
    ctx.softplus, _, ctx.backend = inputs[8:11]
    ctx.mark_non_differentiable(output[2])
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(output[2], *inputs[:8])


def _differentiate(
    ctx: Any, dy: Tensor | None, d_last_state: Tensor | None, _: None
) -> tuple[Tensor | None, ...]:
    checkpoints, *inputs = ctx.saved_tensors
    dy = torch.zeros_like(inputs[0]) if dy is None else dy
    grads = iter(_backward_operator(inputs, dy, d_last_state, checkpoints, ctx.softplus, ctx.backend))
    return *[None if tensor is None else next(grads) for tensor in inputs], None, None, None, None


_operator = register_operator(
    "selective_scan", _forward, _fake_outputs, _save, _differentiate, check=_check_registered_form
)
_backward_operator = register_operator(
    "selective_scan_backward", _backward, _empty_gradients, check=_check_backward
)
