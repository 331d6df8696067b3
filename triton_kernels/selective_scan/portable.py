"""Launches of the scan's portable kernels.

When batch x channels fills the GPU, each pass reads its inputs once. Otherwise it is split, with a
program for every chunk: two launches first find what enters each one.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from fastcrop.triton_kernels.choice import tunable
from fastcrop.triton_kernels.common import ceil_div
from fastcrop.triton_kernels.launcher import Launch
from fastcrop.triton_kernels.recurrence import Carry
from fastcrop.triton_kernels.selective_scan.arguments import CHUNK, TUNED_STATES, Given, Scan
from fastcrop.triton_kernels.selective_scan.kernels import (
    scan_backward,
    scan_carry,
    scan_forward,
    scan_summarize,
)
from fastcrop.triton_kernels.selective_scan.shape import Shape
from fastcrop.triton_kernels.selective_scan.sums import Gradients
from fastcrop.triton_kernels.selective_scan.tile import Sizes

FULL_GPU = 1024  # warps: about eight on each multiprocessor of an H100


class Config(NamedTuple):
    channels: int  # in a block
    warps: int


@tunable
def choose_config(backward: bool, states: int, gated: bool, align: int) -> list[Config]:
    """From the compiler's counts rather than timings. Unaligned backward passes run short of registers."""
    wide, narrow, single = Config(32, warps=4), Config(16, warps=4), Config(8, warps=1)
    if backward and align == 1 and gated:
        return [narrow, wide, single]
    if backward and align == 1 and states == 1:
        return [single, wide, narrow]
    return [wide, narrow, single]


@tunable
def choose_carry() -> list[Carry]:
    return [Carry(32, 16, warps=1), Carry(128, 8, warps=4)]


@tunable
def choose_split(backward: bool, states: int, warps: int, chunks: int) -> list[bool]:
    """Whether a pass gets a program for every chunk. Its warps and chunks are rounded down to powers of 2."""
    split = warps < FULL_GPU and chunks >= 4
    return [split, not split]


class _Pass:
    """What forward and backward have in common: a grid, its sizes, and the launches that precede a split."""

    def __init__(self, shape: Shape, backward: bool) -> None:
        batch, dim, groups, N, L = shape[:5]
        align, chunks = shape.align, ceil_div(L, CHUNK)
        block, warps = choose_config(backward, N, shape.gated, align)
        block = min(
            block, max(4, triton.next_power_of_2(dim // groups))
        )  # a warp takes four channels at once
        warps, self.blocks = min(warps, block // 4), ceil_div(dim // groups, block)
        programs = batch * groups * self.blocks
        rounded = (1 << count.bit_length() >> 1 for count in (programs * warps, chunks - 1))
        self.split = chunks > 1 and choose_split(backward, N, *rounded)
        self.grid = (programs * (chunks if self.split else 1),)
        self.fixed: dict[str, Any] = dict(
            strides=shape.kernel_strides(align),
            dim=dim,
            groups=groups,
            units=L // align,
            split=int(self.split),
            S=Sizes(*map(tl.constexpr, (N, block, align, shape.softplus, N in TUNED_STATES))),
            num_warps=warps,
        )
        self._spans = batch * dim * chunks
        self._summarize = Launch(scan_summarize, self.grid, **self.fixed)
        lanes, batched, warps = choose_carry()
        self._carry = Launch(
            scan_carry,
            (ceil_div(batch * dim * N, lanes),),
            sequences=batch * dim,
            dim=dim,
            chunks=chunks,
            N=N,
            WAY=-1 if backward else 1,
            LANES=lanes,
            BATCHED=batched,
            num_warps=warps,
        )

    def find_what_enters(self, scan: Scan, given: Given, entering: Tensor) -> None:
        """Fills `entering` with each chunk's state or, in a backward pass, its adjoint."""
        spans = entering.new_empty(self._spans)
        self._summarize(scan=scan, given=given, spans_ptr=spans, states_ptr=entering)
        self._carry(A_ptr=scan.A, spans_ptr=spans, states_ptr=entering)


class Portable:
    def __init__(self, shape: Shape) -> None:
        if shape.L > 2**31 - CHUNK:
            raise NotImplementedError(f"its kernels count steps in 32 bits, and L is {shape.L}")
        self._plane = shape.plane
        self._forth, self._back = forth, back = _Pass(shape, backward=False), _Pass(shape, backward=True)
        self._forward = Launch(scan_forward, forth.grid, **forth.fixed)
        self._backward = Launch(scan_backward, back.grid, **back.fixed)
        self._gradients = Gradients(shape, back.blocks, shape.batch * ceil_div(shape.L, CHUNK), rows=16)

    def forward(self, scan: Scan, y: Tensor, last_state: Tensor, checkpoints: Tensor) -> None:
        if self._forth.split:
            self._forth.find_what_enters(scan, Given(), checkpoints)
        plane = self._plane if checkpoints.numel() > self._plane else 0
        self._forward(scan=scan, y_ptr=y, last_state_ptr=last_state, states_ptr=checkpoints, plane=plane)

    def backward(self, scan: Scan, dy: Tensor, d_last_state: Tensor | None, checkpoints: Tensor) -> Scan:
        given, adjoints = Given(dy, d_last_state), checkpoints.new_empty(self._plane)
        if self._back.split:
            self._back.find_what_enters(scan, given, adjoints)
        partials = self._gradients.allocate(scan)
        self._backward(scan=scan, given=given, states_ptr=checkpoints, adjoints_ptr=adjoints, grads=partials)
        return self._gradients.finish(scan, partials)
