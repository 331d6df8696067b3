"""Launching the scan that runs on every GPU and at every size.

Each pass is three launches: summarise every segment of every direction (see walk.py), chain the summaries
into the state that enters each, and walk the tiles again from those states. Nothing is copied or
transposed, and the step size never reaches memory.
"""

from functools import cached_property
from typing import Any, Literal, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastcrop.triton_kernels.choice import tunable
from fastcrop.triton_kernels.common import ceil_div
from fastcrop.triton_kernels.launcher import Launch
from fastcrop.triton_kernels.recurrence import Carry
from fastcrop.triton_kernels.ss2d.arguments import Inputs, Shape, output_dtype
from fastcrop.triton_kernels.ss2d.backward import Buffers, ss2d_backward
from fastcrop.triton_kernels.ss2d.carry import ss2d_carry, ss2d_summarize
from fastcrop.triton_kernels.ss2d.forward import ss2d_forward
from fastcrop.triton_kernels.ss2d.walk import TILE, Sizes

Kernel = Literal["summarize", "forward", "backward"]

MOST_OFFSET = 2**31  # of a walk that counts in 32 bits


class Config(NamedTuple):
    channels: int  # in a block
    states: int  # in a group
    warps: int
    stages: int = 1  # of backward's loads


@tunable
def choose_config(kernel: Kernel, channels: int, rank: int, states: int, dtype: torch.dtype) -> list[Config]:
    """First, the largest blocks that do not spill on sm_90."""
    half = dtype != torch.float32  # an fp32 product is three products, and needs their registers
    if states > 1:
        if kernel == "backward":
            group = 8 if half else 4 if rank <= 32 else 2
        else:
            group = 16 if kernel == "forward" and half else 8
        return [Config(32, group, warps=4), Config(32, group // 2, warps=4), Config(16, group, warps=2)]
    if kernel != "backward":
        return [Config(32, 1, warps=2), Config(32, 1, warps=4), Config(64, 1, warps=4)]
    if rank > 128:  # loading ahead would overflow shared memory
        return [Config(32, 1, warps=4)]
    # Few of these warps fit on a multiprocessor, so they load ahead. Wider blocks write fewer partials.
    others = [Config(32, 1, warps=4, stages=3), Config(32, 1, warps=2)]
    if not half:
        return others
    return [Config(32, 1, warps=2, stages=3) if channels % 64 else Config(64, 1, warps=4, stages=3), *others]


@tunable
def choose_carry(one_state: bool) -> list[Carry]:
    """With one state there are few lanes to fill the GPU, so each keeps more loads in flight."""
    if one_state:
        return [Carry(32, 32, warps=1), Carry(128, 16, warps=4)]
    return [Carry(256, 8, warps=2), Carry(128, 16, warps=4)]


def _tiles(size: int) -> int:
    return ceil_div(size, TILE.value)


class Portable:
    """The launches for one shape, each planned when it is first needed."""

    def __init__(self, shape: Shape, dtype: torch.dtype) -> None:
        self.shape, self.dtype = shape, dtype
        self.tiles = shape.batch * _tiles(shape.H) * _tiles(shape.W)

    def forward(self, inputs: Inputs) -> Tensor:
        states, _ = self._entering_segments(inputs, None)
        y = torch.empty_like(inputs.x, dtype=output_dtype(self.dtype))
        self._forward(inputs=inputs, states_ptr=states, sums_ptr=_fp32_sums(y), y_ptr=y)
        return y

    def backward(self, inputs: Inputs, dy: Tensor) -> Inputs:
        x, projection, dt_weight, dt_bias, A_logs, Ds = inputs
        sizes = self._backward.fixed["S"]
        blocks, groups = sizes.BLOCKS.value, sizes.GROUPS.value
        partials = Inputs(
            x.new_empty((1, *x.shape)),
            # Groups of states add to one partial.
            x.new_empty((blocks, *projection.shape), dtype=x.dtype if groups == 1 else torch.float32),
            Ds.new_empty((self.tiles, *dt_weight.shape)),
            Ds.new_empty((self.tiles * groups, *dt_bias.shape)),
            Ds.new_empty((self.tiles, *A_logs.shape)),
            Ds.new_empty((self.tiles, *Ds.shape)),
        )
        q_terms = torch.empty_like(x, dtype=torch.float32)
        buffers = Buffers(dy, *self._entering_segments(inputs, dy), q_terms, _fp32_sums(partials.x))
        self._backward(inputs=inputs, buffers=buffers, grads=partials)
        return partials

    def _entering_segments(self, inputs: Inputs, dy: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """The state that enters each segment and, given dy, the adjoint that enters it from the far end."""
        batch, H, W, D, _, N, _ = self.shape
        segments = max(H * _tiles(W), W * _tiles(H))
        spans = inputs.Ds.new_empty((batch, 4, segments, D))
        states = inputs.Ds.new_empty((batch, 4, segments, N, D))
        adjoints = None if dy is None else torch.empty_like(states)
        self._summarize(inputs=inputs, dy_ptr=dy, spans_ptr=spans, states_ptr=states, adjoints_ptr=adjoints)
        carry = self._carries[dy is not None]
        carry(A_logs_ptr=inputs.A_logs, spans_ptr=spans, states_ptr=states, adjoints_ptr=adjoints)
        return states, adjoints

    @cached_property
    def _summarize(self) -> Launch:
        return self._launch("summarize", ss2d_summarize)

    @cached_property
    def _forward(self) -> Launch:
        return self._launch("forward", ss2d_forward)

    @cached_property
    def _backward(self) -> Launch:
        return self._launch("backward", ss2d_backward, pixels=self.shape.batch * self.shape.H * self.shape.W)

    @cached_property
    def _carries(self) -> list[Launch]:
        """For states alone, and with adjoints."""
        batch, H, W, D, _, N, _ = self.shape
        lanes, batched, warps = choose_carry(N == 1)
        sizes = {"H": H, "W": W, "D": D, "N": N, "LANES": lanes, "BATCHED": batched, "num_warps": warps}
        return [Launch(ss2d_carry, (batch * 4 * ceil_div(N * D, lanes), ways), **sizes) for ways in (1, 2)]

    def _launch(self, name: Kernel, kernel: Any, **fixed: int) -> Launch:
        _, H, W, D, R, N, P = self.shape
        config = choose_config(name, D, R, N, self.dtype)
        group, block_rank = min(config.states, triton.next_power_of_2(N)), max(16, triton.next_power_of_2(R))
        blocks, groups = ceil_div(D, config.channels), ceil_div(N, group)
        huge = TILE.value * W * max(D, 4 * P) >= MOST_OFFSET
        sizes = D, R, N, P, config.channels, block_rank, group, blocks, groups, config.stages, huge
        grid = (self.tiles * blocks * (4 * groups if name == "summarize" else 1),)
        return Launch(
            kernel, grid, H=H, W=W, S=Sizes(*map(tl.constexpr, sizes)), num_warps=config.warps, **fixed
        )


def _fp32_sums(result: Tensor) -> Tensor:
    return result if result.dtype == torch.float32 else torch.empty_like(result, dtype=torch.float32)
