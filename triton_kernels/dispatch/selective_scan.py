"""The Triton backend of `fastcrop.selective_scan`: tuned kernels where they apply, or the portable ones."""

from typing import Any

import torch
from torch import Tensor

from fastcrop.triton_kernels.choice import planned
from fastcrop.triton_kernels.dispatch.families import tuned_family
from fastcrop.triton_kernels.selective_scan.arguments import Scan
from fastcrop.triton_kernels.selective_scan.portable import Portable
from fastcrop.triton_kernels.selective_scan.shape import Plan, Shape, describe


@planned
def _plan(description: tuple[Any, ...], device: torch.device) -> Plan:
    shape = Shape.of(description)
    family = tuned_family(shape.N)
    return (family and family.plan_scan(shape, device)) or Portable(shape)


def forward(
    u: Tensor, scan: Scan, softplus: bool, y: Tensor, last_state: Tensor, checkpoints: Tensor
) -> None:
    _plan(describe(scan, softplus, y), u.device).forward(scan, y, last_state, checkpoints)


def backward(
    u: Tensor, scan: Scan, softplus: bool, dy: Tensor, d_last_state: Tensor | None, checkpoints: Tensor
) -> Scan:
    return _plan(describe(scan, softplus, dy), u.device).backward(scan, dy, d_last_state, checkpoints)
