"""The Triton backend of `fastcrop.selective_scan`: tuned kernels where they apply, or the portable ones."""

import torch
from torch import Tensor

from fastcrop.triton_kernels.choice import planned
from fastcrop.triton_kernels.selective_scan.arguments import TUNED_STATES, Scan
from fastcrop.triton_kernels.selective_scan.portable import Portable
from fastcrop.triton_kernels.selective_scan.shape import Plan, Shape
from fastcrop.triton_kernels.tuned import many_states, one_state


@planned
def _plan(shape: Shape, device: torch.device) -> Plan:
    family = one_state if shape.N == 1 else many_states
    tuned = family.plan_scan(shape, device) if shape.N in TUNED_STATES else None
    return tuned or Portable(shape)


def forward(
    u: Tensor, scan: Scan, softplus: bool, y: Tensor, last_state: Tensor, checkpoints: Tensor
) -> None:
    _plan(Shape.of(scan, softplus, y), u.device).forward(scan, y, last_state, checkpoints)


def backward(
    u: Tensor, scan: Scan, softplus: bool, dy: Tensor, d_last_state: Tensor | None, checkpoints: Tensor
) -> Scan:
    return _plan(Shape.of(scan, softplus, dy), u.device).backward(scan, dy, d_last_state, checkpoints)
