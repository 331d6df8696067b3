"""The Triton backend of `fastcrop.ss2d`.

Each pass is three launches, whatever the map's size: summarise every segment of every direction
(see walk.py), chain the summaries into the state that enters each, and walk the tiles again from
those states. Nothing is copied or transposed, and the step size never reaches memory.
"""

from functools import cache
from typing import Literal, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastcrop.triton_kernels.common import ceil_div
from fastcrop.triton_kernels.recurrence import Carry
from fastcrop.triton_kernels.ss2d.backward import Buffers, ss2d_backward
from fastcrop.triton_kernels.ss2d.carry import ss2d_carry, ss2d_summarize
from fastcrop.triton_kernels.ss2d.forward import ss2d_forward
from fastcrop.triton_kernels.ss2d.walk import TILE, Inputs, Sizes

Kernel = Literal["summarize", "forward", "backward"]


class Config(NamedTuple):
    channels: int  # in a block
    states: int  # in a group
    warps: int
    stages: int = 1


def choose_config(kernel: Kernel, channels: int, rank: int, states: int, dtype: torch.dtype) -> Config:
    """The largest blocks that do not spill on sm_90, from the compiler's counts rather than timings."""
    half = dtype != torch.float32  # an fp32 product is three products, and needs their registers
    if states > 1:
        if kernel == "backward":
            return Config(32, 8 if half else 4 if rank <= 32 else 2, warps=4)
        return Config(32, 16 if kernel == "forward" and half else 8, warps=4)
    if kernel != "backward":
        return Config(32, 1, warps=2)
    if rank > 128:  # loading ahead would overflow shared memory
        return Config(32, 1, warps=4)
    # Few of these warps fit on a multiprocessor, so they load ahead. Wider blocks write fewer partials.
    if half:
        return Config(64, 1, warps=4, stages=2) if channels % 64 == 0 else Config(32, 1, warps=2, stages=2)
    return Config(32, 1, warps=4, stages=2)


def choose_carry(states: int) -> Carry:
    """With one state there are few lanes to fill the GPU, so each keeps more loads in flight."""
    return Carry(32, 32, warps=1) if states == 1 else Carry(256, 8, warps=2)


@cache
def _compile_time_sizes(config: Config, D: int, R: int, N: int, P: int, huge: bool) -> Sizes:
    group = min(config.states, triton.next_power_of_2(N))
    blocks, groups = ceil_div(D, config.channels), ceil_div(N, group)
    block_rank = max(16, triton.next_power_of_2(R))
    sizes = D, R, N, P, config.channels, block_rank, group, blocks, groups, config.stages, huge
    return Sizes(*map(tl.constexpr, sizes))


def _plan(kernel: Kernel, inputs: Inputs) -> tuple[Sizes, int, int]:
    """The kernel's compile-time sizes, its warps, and its number of (tile, channel block) pairs."""
    batch, H, W, D = inputs.x.shape
    R, N, P = inputs.dt_weight.shape[-1], inputs.A_logs.shape[-1], inputs.projection.shape[-1]
    config = choose_config(kernel, D, R, N, inputs.x.dtype)
    sizes = _compile_time_sizes(config, D, R, N, P, TILE.value * W * max(D, 4 * P) >= 2**31)
    return sizes, config.warps, batch * _tiles(H) * _tiles(W) * sizes.BLOCKS.value


def _tiles(size: int) -> int:
    return ceil_div(size, TILE.value)


def _entering_segments(inputs: Inputs, dy: Tensor | None = None) -> tuple[Tensor, Tensor | None]:
    """The state that enters each segment and, given dy, the adjoint that enters it from the far end."""
    batch, H, W, D = inputs.x.shape
    N = inputs.A_logs.shape[-1]
    segments = max(H * _tiles(W), W * _tiles(H))
    spans = inputs.Ds.new_empty(batch, 4, segments, D)
    states = inputs.Ds.new_empty(batch, 4, segments, N, D)
    adjoints = None if dy is None else torch.empty_like(states)

    sizes, warps, pairs = _plan("summarize", inputs)
    grid = (pairs * 4 * sizes.GROUPS.value,)
    ss2d_summarize[grid](inputs, dy, spans, states, adjoints, H, W, sizes, num_warps=warps)

    lanes, batched, warps = choose_carry(N)
    ss2d_carry[batch * 4 * ceil_div(N * D, lanes), 1 if dy is None else 2](
        inputs.A_logs, spans, states, adjoints, H, W, D=D, N=N, LANES=lanes, BATCHED=batched, num_warps=warps
    )
    return states, adjoints


def _fp32_sums(result: Tensor) -> Tensor:
    return result if result.dtype == torch.float32 else torch.empty_like(result, dtype=torch.float32)


def forward(*tensors: Tensor) -> None:
    inputs, y = Inputs(*tensors[:-1]), tensors[-1]
    states, _ = _entering_segments(inputs)
    sizes, warps, pairs = _plan("forward", inputs)
    ss2d_forward[(pairs,)](inputs, states, _fp32_sums(y), y, *y.shape[1:3], sizes, num_warps=warps)


def backward(*tensors: Tensor) -> tuple[Tensor, ...]:
    inputs, dy = Inputs(*tensors[:-1]), tensors[-1]
    x, projection, *parameters = inputs
    batch, H, W, _ = x.shape
    sizes, warps, pairs = _plan("backward", inputs)

    blocks, dx = sizes.BLOCKS.value, torch.empty_like(x)
    partial_dtype = x.dtype if sizes.GROUPS.value == 1 else torch.float32  # groups add to their partial
    grads = Inputs(
        dx,
        x.new_empty(blocks, *projection.shape, dtype=partial_dtype),
        *(parameter.new_empty(pairs // blocks, *parameter.shape) for parameter in parameters),
    )
    buffers = Buffers(
        dy, *_entering_segments(inputs, dy), torch.empty_like(x, dtype=torch.float32), _fp32_sums(dx)
    )
    ss2d_backward[(pairs,)](inputs, buffers, grads, H, W, batch * H * W, sizes, num_warps=warps)
    del buffers  # lowers the peak

    d_projection = grads.projection.sum(0).to(x.dtype)
    d_projection[..., sizes.R.value + 2 * sizes.N.value :] = 0
    return dx, d_projection, *(partial.sum(0) for partial in grads[2:])
