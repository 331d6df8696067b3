"""The Triton backend of `fastcrop.selective_scan`.

When batch x channels fills the GPU, each pass is one launch that reads its inputs once. Otherwise it
is split, with a program for every chunk: two launches first find what enters each one.
"""

import math
from functools import cache
from typing import Any, Literal, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastcrop.ops.selective_scan.arguments import CHUNK, Scan, sum_gradients
from fastcrop.triton_kernels.common import ceil_div, disguise
from fastcrop.triton_kernels.recurrence import Carry
from fastcrop.triton_kernels.selective_scan.kernels import (
    scan_backward,
    scan_carry,
    scan_forward,
    scan_summarize,
)
from fastcrop.triton_kernels.selective_scan.tile import Sizes

FULL_GPU = 1024  # warps: about eight on each multiprocessor of an H100


class Config(NamedTuple):
    channels: int  # in a block
    warps: int


def choose_config(step: Literal["forward", "backward"], states: int, gated: bool, align: int) -> Config:
    """From the compiler's counts rather than timings. Unaligned backward passes run short of registers."""
    if step == "backward" and align == 1 and gated:
        return Config(16, warps=4)
    if step == "backward" and align == 1 and states == 1:
        return Config(8, warps=1)
    return Config(32, warps=4)


def choose_carry() -> Carry:
    return Carry(32, 16, warps=1)


def choose_split(warps: int, chunks: int) -> bool:
    """Whether a pass that would launch so many `warps` gets a program for every chunk."""
    return warps < FULL_GPU and chunks > 4


class Plan(NamedTuple):
    scan: Any
    dy: Any
    sizes: Sizes
    warps: int
    blocks: int  # in a group
    programs: int  # when not split
    shape: tuple[int, int, int]  # dim, groups, and L in units of ALIGN


@cache
def _compile_time_sizes(*sizes: int) -> Sizes:
    return Sizes(*map(tl.constexpr, sizes))


def _plan(scan: Scan, softplus: bool, dy: Tensor | None = None) -> Plan:
    (batch, groups, states, length), dim = scan.B.shape, scan.A.shape[0]
    if length > 2**31 - CHUNK:
        raise NotImplementedError(f"its kernels count steps in 32 bits, and L is {length}")
    sequences = {"u": scan.u, "delta": scan.delta, "B": scan.B, "C": scan.C, "z": scan.z, "dy": dy}
    strides = {
        name: [stride if size > 1 else 0 for size, stride in zip(t.shape[:-1], t.stride(), strict=False)]
        for name, t in sequences.items()
        if t is not None
    }
    align = math.gcd(8, length, *(stride for outer in strides.values() for stride in outer))
    align = 1 if align == 2 else align  # one variant fewer to compile
    block, warps = choose_config("forward" if dy is None else "backward", states, scan.z is not None, align)
    block = min(block, max(4, triton.next_power_of_2(dim // groups)))  # a warp takes four channels at once
    arguments: dict[str, Any] = {
        name: (sequences[name], *(disguise(s // align) for s in outer)) for name, outer in strides.items()
    }
    dy_argument, blocks = arguments.pop("dy", None), ceil_div(dim // groups, block)
    return Plan(
        scan._replace(**arguments),
        dy_argument,
        _compile_time_sizes(states, block, align, softplus),
        min(warps, block // 4),
        blocks,
        batch * groups * blocks,
        (dim, groups, length // align),
    )


def _find_what_enters(plan: Plan, entering: Tensor) -> None:
    """Fills `entering` with each chunk's state or, if the plan has dy, its adjoint."""
    batch, dim, chunks, states = entering.shape
    spans = entering.new_empty(batch, dim, chunks)
    scan_summarize[(plan.programs * chunks,)](
        plan.scan, plan.dy, spans, entering, *plan.shape, 1, plan.sizes, num_warps=plan.warps
    )
    lanes, batched, warps = choose_carry()
    scan_carry[(ceil_div(batch * dim * states, lanes),)](
        plan.scan.A,
        spans,
        entering,
        batch * dim,
        dim,
        chunks,
        N=states,
        WAY=1 if plan.dy is None else -1,
        LANES=lanes,
        BATCHED=batched,
        num_warps=warps,
    )


def forward(
    _: Tensor, scan: Scan, softplus: bool, y: Tensor, last_state: Tensor, checkpoints: Tensor
) -> None:
    plan, chunks = _plan(scan, softplus), checkpoints.shape[2]
    if split := choose_split(plan.programs * plan.warps, chunks):
        _find_what_enters(plan, checkpoints)
    scan_forward[(plan.programs * (chunks if split else 1),)](
        plan.scan, y, last_state, checkpoints, *plan.shape, int(split), plan.sizes, num_warps=plan.warps
    )


def backward(
    _: Tensor, scan: Scan, softplus: bool, dy: Tensor, d_last_state: Tensor | None, checkpoints: Tensor
) -> Scan:
    plan, (batch, dim, chunks, states) = _plan(scan, softplus, dy), checkpoints.shape
    adjoints = torch.empty_like(checkpoints)
    if split := d_last_state is None and choose_split(plan.programs * plan.warps, chunks):
        _find_what_enters(plan, adjoints)
    elif d_last_state is not None:
        adjoints[:, :, -1] = d_last_state

    du, d_delta = scan.u.new_empty(dy.shape), scan.u.new_empty(dy.shape)
    dz = None if scan.z is None else torch.empty_like(du)
    d_coefficients = checkpoints.new_empty(*scan.B.shape[:2], plan.blocks, 2 * states, dy.shape[-1])
    d_parameters = checkpoints.new_empty(batch, dim, chunks, states + 2)
    scan_backward[(plan.programs * (chunks if split else 1),)](
        plan.scan, plan.dy, checkpoints, adjoints, du, d_delta, dz, d_coefficients, d_parameters,
        int(d_last_state is not None), *plan.shape, int(split), plan.sizes, num_warps=plan.warps,
    )  # fmt: skip
    return sum_gradients(du, d_delta, dz, d_coefficients, d_parameters)
