"""The scan's arguments: what users may pass, and the one form that backends get."""

import math

import torch
from torch import Tensor

from fastcrop.ops.autocast import cast, dense
from fastcrop.ops.checks import check_states, check_tensor, once_per_signature
from fastcrop.triton_kernels.selective_scan.arguments import CHUNK, Scan

__all__ = ["CHUNK", "Scan"]


def check(scan: Scan) -> None:
    """Accepts what users may pass: B and C may also be (batch, N, L) or (dim, N), and A complex."""
    _check(*scan)


@once_per_signature
def _check(*tensors: Tensor | None) -> None:
    scan = Scan._make(tensors)
    check_tensor("u", scan.u, ("batch", "dim", "L"))
    (batch, dim, length), device = scan.u.shape, scan.u.device
    is_complex = isinstance(scan.A, Tensor) and scan.A.is_complex()
    check_tensor("A", scan.A.real if is_complex else scan.A, (dim, "N"), device=device)
    states = check_states("A", scan.A)
    check_tensor("delta", scan.delta, scan.u.shape, device=device)
    for name, shape in ("D", (dim,)), ("z", scan.u.shape), ("delta_bias", (dim,)):
        if (tensor := getattr(scan, name)) is not None:
            check_tensor(name, tensor, shape, device=device)

    columns = 2 * length if is_complex else length  # real and imaginary parts alternate
    shapes = {2: (dim, states), 3: (batch, states, columns), 4: (batch, "groups", states, columns)}
    for name, tensor in ("B", scan.B), ("C", scan.C):
        rank = tensor.dim() if isinstance(tensor, Tensor) else 4
        real = tensor.real if is_complex and rank == 2 else tensor
        check_tensor(name, real, shapes.get(rank, shapes[4]), device=device)
        if rank == 4 and (tensor.shape[1] == 0 or dim % tensor.shape[1]):
            raise ValueError(f"{name} must have a number of groups that divides {dim}, got {tensor.shape[1]}")


def is_registered_form(scan: Scan) -> bool:
    """Whether the registered operator takes these as they are."""
    return scan.B.dim() == 4 and scan.B.shape == scan.C.shape and not scan.A.dtype.is_complex


def with_common_groups(scan: Scan) -> Scan:
    """B and C as (batch, groups, N, L). A constant one is a group for each channel."""
    if scan.B.dim() == 4 and scan.B.shape == scan.C.shape:
        return scan
    batch, _, length = scan.u.shape

    def four_dimensional(tensor: Tensor) -> Tensor:
        if tensor.dim() == 2:
            return tensor[None, :, :, None].expand(batch, -1, -1, length)
        return tensor[:, None] if tensor.dim() == 3 else tensor

    B, C = four_dimensional(scan.B), four_dimensional(scan.C)
    if B.shape[1] != C.shape[1]:
        groups = math.lcm(int(B.shape[1]), int(C.shape[1]))
        B, C = (t.repeat_interleave(groups // t.shape[1], dim=1) for t in (B, C))
    return scan._replace(B=B, C=C)


def state_dtype(u: Tensor) -> torch.dtype:
    return torch.float64 if u.dtype == torch.float64 else torch.float32


def along_length(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    tensor = cast(tensor, dtype)
    return tensor if tensor.stride(-1) == 1 else tensor.clone(memory_format=torch.contiguous_format)


def for_backend(scan: Scan) -> Scan:
    u, delta, A, B, C, D, z, delta_bias = scan
    dtype, wide = u.dtype, state_dtype(u)
    if not (dtype is delta.dtype is B.dtype is C.dtype and (z is None or z.dtype is dtype)):
        dtype = wide
    elif (  # the usual case, which the calls below would take twice as long to leave alone
        1 == u.stride()[2] == delta.stride()[2] == B.stride()[3] == C.stride()[3]
        and (z is None or z.stride()[2] == 1)
        and (A.dtype is wide and A.is_contiguous())
        and (D is None or (D.dtype is wide and D.is_contiguous()))
        and (delta_bias is None or (delta_bias.dtype is wide and delta_bias.is_contiguous()))
    ):
        return scan
    return Scan(
        along_length(u, dtype),
        along_length(delta, dtype),
        dense(A, wide),
        along_length(B, dtype),
        along_length(C, dtype),
        None if D is None else dense(D, wide),
        None if z is None else along_length(z, dtype),
        None if delta_bias is None else dense(delta_bias, wide),
    )
