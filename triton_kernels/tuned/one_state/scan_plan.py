"""Choosing and launching the selective scan's kernels for one state."""

from functools import cached_property
from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from fastcrop.triton_kernels.choice import Family
from fastcrop.triton_kernels.common import ceil_div
from fastcrop.triton_kernels.launcher import Launch
from fastcrop.triton_kernels.selective_scan.arguments import CHUNK, Scan
from fastcrop.triton_kernels.selective_scan.portable import Portable
from fastcrop.triton_kernels.selective_scan.shape import Shape
from fastcrop.triton_kernels.selective_scan.sums import Gradients
from fastcrop.triton_kernels.selective_scan.trial import try_scan
from fastcrop.triton_kernels.tuned.one_state.scan_kernels import (
    CHANNELS,
    Options,
    one_state_scan_backward,
    one_state_scan_forward,
)
from fastcrop.triton_kernels.tuned.one_state.worthwhile import is_worthwhile


class Variant(NamedTuple):
    dtype: torch.dtype
    y_dtype: torch.dtype
    softplus: bool
    has_D: bool
    has_bias: bool
    gated: bool
    align: int
    N: int = 1


class OneStateScan:
    """It leaves to `Portable` a call that starts off a 16-byte boundary, or lacks planes of checkpoints."""

    def __init__(self, shape: Shape) -> None:
        self._shape, self._plane, align = shape, shape.plane, shape.align
        width = shape.dim // shape.groups
        blocks = ceil_div(width, CHANNELS.value)
        grid = (shape.batch * shape.groups * blocks,)
        fixed = {
            "strides": shape.kernel_strides(align),
            "width": width,
            "groups": shape.groups,
            "units": shape.L // align,
            "V": Options(tl.constexpr(align), tl.constexpr(shape.softplus)),
            "num_warps": CHANNELS.value // 16,
        }
        self._forward = Launch(one_state_scan_forward, grid, **fixed)
        self._backward = Launch(one_state_scan_backward, grid, **fixed, plane=self._plane)
        self._gradients = Gradients(shape, blocks, shape.batch)

    @cached_property
    def _portable(self) -> Portable:
        return Portable(self._shape)

    def forward(self, scan: Scan, y: Tensor, last_state: Tensor, checkpoints: Tensor) -> None:
        if not _are_aligned(scan.u, scan.delta, scan.z):
            self._portable.forward(scan, y, last_state, checkpoints)
            return
        plane = self._plane if checkpoints.numel() > self._plane else 0
        self._forward(scan=scan, y_ptr=y, last_state_ptr=last_state, checkpoints_ptr=checkpoints, plane=plane)

    def backward(self, scan: Scan, dy: Tensor, d_last_state: Tensor | None, checkpoints: Tensor) -> Scan:
        if checkpoints.numel() == self._plane or not _are_aligned(scan.u, scan.delta, scan.z, dy):
            return self._portable.backward(scan, dy, d_last_state, checkpoints)
        partials = self._gradients.allocate(scan)
        d_last_state_ptr = checkpoints if d_last_state is None else d_last_state  # None would compile again
        self._backward(
            scan=scan,
            dy_ptr=dy,
            d_last_state_ptr=d_last_state_ptr,
            has_d_last_state=int(d_last_state is not None),
            checkpoints_ptr=checkpoints,
            partials=partials,
        )
        return self._gradients.finish(scan, partials)


def _are_aligned(*tensors: Tensor | None) -> bool:
    return not any([tensor is not None and tensor.data_ptr() % 16 for tensor in tensors])


def _trial(variant: Variant, device: torch.device) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """Two groups of a block and a part, through two strips and a part."""
    return try_scan(OneStateScan, variant, device, dim=2 * 40, length=2 * CHUNK + 16 + variant.align)


_family = Family("selective_scan, N = 1", _trial)


def plan_scan(shape: Shape, device: torch.device) -> OneStateScan | None:
    strides = shape.outer_strides
    channel_strides = [outer[1] for outer in (strides.u, strides.delta, strides.z, strides.y) if outer]
    if max(shape.L, *channel_strides) * CHANNELS.value >= 2**31:  # a block's offsets have 32 bits
        return None
    variant = Variant(
        shape.dtype, shape.y_dtype, shape.softplus, shape.has_D, shape.has_bias, shape.gated, shape.align
    )
    worthwhile = shape.dim // shape.groups >= 16 and is_worthwhile(False, shape.batch * shape.dim, shape.L)
    return OneStateScan(shape) if _family.runs(variant, device, worthwhile) else None
