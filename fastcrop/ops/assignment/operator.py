"""The linear assignment problem as a PyTorch operator.

A backend gets finite costs, (problems, queries, targets), and `valid`, (problems, targets), neither of
them empty. It writes each matched query's target into `matches`, which arrives full of UNMATCHED.
"""

import torch
from torch import Tensor

from fastcrop.ops.backends import Backends, check_backend, requested_backend
from fastcrop.ops.checks import check_tensor
from fastcrop.ops.registration import register_operator

UNMATCHED = -1
NOT_FINITE_COST = 1e6

backends = Backends(
    "assign", triton="fastcrop.triton_kernels.assignment", reference="fastcrop.ops.assignment.reference"
)


def assign(cost: Tensor, valid: Tensor, *, backend: str | None = None) -> Tensor:
    """Each query's target in a cheapest assignment, or UNMATCHED: (..., queries), int64.

    As many pairs are made as there are queries or valid targets, whichever is fewer. Backends agree on
    the total cost, but may break ties differently. NaN and both infinities cost NOT_FINITE_COST.

    Args:
        cost: (..., queries, targets); every leading index is a problem of its own.
        valid: (..., targets), broadcast: False for padding.
        backend: "triton" solves on the GPU. Every other name means SciPy, on the host.
    """
    check_backend(backend)
    check_tensor("cost", cost)
    if cost.ndim < 2:
        raise ValueError(f"cost must have shape (..., queries, targets), got {tuple(cost.shape)}")
    if not isinstance(valid, Tensor):
        raise TypeError(f"valid must be a bool tensor, got {type(valid).__name__}")
    if valid.dtype != torch.bool or valid.device != cost.device:
        raise TypeError(f"valid must be a bool tensor on {cost.device}, got {valid.dtype} on {valid.device}")
    shape = (*cost.shape[:-2], cost.shape[-1])
    sizes = zip(reversed(valid.shape), reversed(shape), strict=False)
    if valid.ndim > len(shape) or any(given not in (1, wanted) for given, wanted in sizes):
        raise ValueError(f"valid must broadcast to {shape}, got {tuple(valid.shape)}")
    return _operator(cost.detach(), valid.expand(shape), backend)


def _assign(cost: Tensor, valid: Tensor, backend: str | None) -> Tensor:
    matches = _unmatched(cost, valid, backend)
    if cost.numel():
        cost = cost.to(torch.promote_types(cost.dtype, torch.float32)).nan_to_num(*[NOT_FINITE_COST] * 3)
        queries, targets = cost.shape[-2:]
        if requested_backend(backend) in ("cpu", "cuda"):  # forced for the other operators' sake
            backend = "reference"
        problems = cost.reshape(-1, queries, targets), valid.reshape(-1, targets)
        backends.run("forward", backend, *problems, matches.view(-1, queries))
    return matches


def _unmatched(cost: Tensor, valid: Tensor, backend: str | None) -> Tensor:
    return cost.new_full(cost.shape[:-1], UNMATCHED, dtype=torch.int64)


_operator = register_operator("assign", _assign, _unmatched)
