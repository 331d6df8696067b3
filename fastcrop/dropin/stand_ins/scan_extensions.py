"""`fwd` and `bwd` of the scan's CUDA extensions, which callers wrap in autograd functions of their own.

`fwd` returns a tensor x, (batch, dim, rows, 2N), that callers hand back to `bwd`. They read the
last state as `x[:, :, -1, 1::2]`; the other rows are ours, and hold the operator's checkpoints.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from fastcrop.dropin.vmamba import delta_for_each_channel
from fastcrop.ops.selective_scan import selective_scan
from fastcrop.ops.selective_scan.arguments import CHUNK, Scan, is_registered_form


def mamba_fwd(
    u: Tensor,
    delta: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None,
    z: Tensor | None,
    delta_bias: Tensor | None,
    delta_softplus: bool,
) -> list[Tensor]:
    """[out, x], and the gated out if there is a z."""
    out, x = _forward(Scan(u, delta, A, B, C, D, None, delta_bias), delta_softplus, fp32_output=False)
    return [out, x] if z is None else [out, x, _gated(out, z)]


def mamba_bwd(
    u: Tensor,
    delta: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None,
    z: Tensor | None,
    delta_bias: Tensor | None,
    dout: Tensor,
    x: Tensor | None,
    out: Tensor | None,
    dz: Tensor | None,
    delta_softplus: bool,
    recompute_out_z: bool,
) -> list[Tensor | None]:
    """The seven gradients; then z's, in `dz` if that is given; then the gated out, if asked."""
    grads = _backward(Scan(u, delta, A, B, C, D, z, delta_bias), dout, x, delta_softplus)
    results = [*grads[:6], grads.delta_bias]
    if grads.z is not None:
        if dz is not None:
            check_shape("dz", dz, u.shape)
        results.append(grads.z if dz is None else dz.copy_(grads.z))
    if recompute_out_z:
        results.append(None if z is None else _gated(out, z))
    return results


def oflex_fwd(
    u: Tensor,
    delta: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None,
    delta_bias: Tensor | None,
    delta_softplus: bool,
    nrows: int = 1,
    out_float: bool = False,
) -> list[Tensor]:
    """[out, x]. `nrows` only tuned the original's launch."""
    delta, delta_bias = delta_for_each_channel(u, delta, delta_bias)
    return _forward(Scan(u, delta, A, B, C, D, None, delta_bias), delta_softplus, out_float)


def oflex_bwd(
    u: Tensor,
    delta: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None,
    delta_bias: Tensor | None,
    dout: Tensor,
    x: Tensor | None,
    delta_softplus: bool,
    nrows: int = 1,
) -> list[Tensor | None]:
    """The seven gradients."""
    full_delta, full_bias = delta_for_each_channel(u, delta, delta_bias)
    du, d_delta, dA, dB, dC, dD, _, d_bias = _backward(
        Scan(u, full_delta, A, B, C, D, None, full_bias), dout, x, delta_softplus
    )
    if full_delta is not delta:
        runs = delta.shape[1], -1
        d_delta = d_delta.unflatten(1, runs).sum(2)
        d_bias = None if d_bias is None else d_bias.view(runs).sum(1)
    return [du, d_delta, dA, dB, dC, dD, d_bias]


@torch.no_grad()
def _forward(scan: Scan, softplus: bool, fp32_output: bool) -> list[Tensor]:
    if is_registered_form(scan):
        out, last_state, checkpoints = torch.ops.fastcrop.selective_scan.default(
            *scan, bool(softplus), bool(fp32_output), None
        )
    else:
        out, last_state = selective_scan(*scan, softplus, True, fp32_output=fp32_output)
        checkpoints = last_state.new_empty(0)
    return [out, _pack(checkpoints, last_state, scan.u.shape[2])]


@torch.no_grad()
def _backward(scan: Scan, dout: Tensor, x: Tensor | None, softplus: bool) -> Scan:
    if x is not None and is_registered_form(scan):
        grads = torch.ops.fastcrop.selective_scan_backward.default(
            list(scan), dout, None, _unpack(x, scan), bool(softplus), None
        )
    else:  # the rare forms, such as a constant B or a complex A, scan a second time
        leaves = Scan._make(None if tensor is None else tensor.detach().requires_grad_() for tensor in scan)
        with torch.enable_grad():
            out = selective_scan(*leaves, softplus, fp32_output=dout.dtype == torch.float32)
        grads = torch.autograd.grad(out, [leaf for leaf in leaves if leaf is not None], dout)
    remaining = iter(grads)
    return Scan._make(None if tensor is None else next(remaining) for tensor in scan)


def _rows(chunks: int) -> int:
    return (chunks + 1) // 2 + 1


def _pack(checkpoints: Tensor, last_state: Tensor, length: int) -> Tensor:
    """Rows are outermost in memory, so that the checkpoints stay one block that `bwd` need not copy."""
    (batch, dim, states), chunks = last_state.shape, (length + CHUNK - 1) // CHUNK
    x = last_state.new_empty((_rows(chunks), batch, dim, 2 * states))
    x.view(-1)[: checkpoints.numel()] = checkpoints
    x[-1, :, :, 1::2] = last_state
    return x.permute(1, 2, 0, 3)


def _unpack(x: Tensor, scan: Scan) -> Tensor:
    (batch, dim, length), states = scan.u.shape, scan.A.shape[1]
    chunks = (length + CHUNK - 1) // CHUNK
    check_shape("x, the second result of fwd,", x, (batch, dim, _rows(chunks), 2 * states))
    shape = batch, dim, chunks, states
    return x.permute(2, 0, 1, 3).reshape(-1)[: math.prod(shape)]


@torch.no_grad()
def _gated(out: Tensor | None, z: Tensor) -> Tensor:
    if out is None:
        raise TypeError("out, the first result of fwd, is needed for recompute_out_z")
    check_shape("z", z, out.shape)
    return (out * F.silu(z)).to(out.dtype)


def check_shape(name: str, tensor: Tensor, shape: tuple[int, ...]) -> None:
    """`check_tensor` reads the layout, which `torch.compile` forbids inside a caller's backward."""
    if tensor.shape != shape:
        raise ValueError(f"{name} must have shape {tuple(shape)}, got {tuple(tensor.shape)}")
