"""The launches that both operators share, and the choices behind them."""

import math
from typing import Any

from torch import Tensor
from triton.experimental.gluon import language as gl

from fastcrop.triton_kernels.choice import forced_kernels, gpu, tunable
from fastcrop.triton_kernels.common import ceil_div, disguise
from fastcrop.triton_kernels.launcher import Launch
from fastcrop.triton_kernels.selective_scan.arguments import Given
from fastcrop.triton_kernels.tuned.many_states.kernels import (
    many_states_backward,
    many_states_forward,
    many_states_summarize,
)
from fastcrop.triton_kernels.tuned.many_states.layouts import CHANNELS, STEPS
from fastcrop.triton_kernels.tuned.many_states.place import Options, Sizes

_FORWARD_REGISTERS = 128  # four programs on a multiprocessor
_KEEP_IN_REGISTERS = "--register-usage-level=10"  # or ptxas spills a few words to schedule loads earlier


@tunable
def choose_tuned(ss2d: bool, states: int, width: int) -> list[bool]:
    """`width` is a group's channels, up to 32. With most lanes idle the portable kernels do less work."""
    return [width >= 16, width < 16]


@tunable
def choose_registers(states: int, exact: bool, gated: bool, ranks: int) -> list[int]:
    """For backward: 168 lets three programs share a multiprocessor, if its shared memory does."""
    crowded = states == 16 and (ranks > 32 or (exact and (gated or ranks > 0)))
    return [255, 168] if crowded or gpu().shared_bytes < 128 * 1024 else [168, 255]


@tunable
def _choose_segments(programs: int, chunks: int) -> list[int]:
    """A split adds two fifths to the work, so it pays only if multiprocessors would stand idle. A
    program first reads every earlier segment's summary, which bounds their number."""
    most = min(chunks // 4, 2 * math.isqrt(chunks))
    filling = max(1, min(most, 3 * gpu().multiprocessors // programs))
    first = filling if filling >= 3 else 1
    return list(dict.fromkeys([first, 1, filling, max(1, filling // 2)]))


def choose_segments(sequences: int, width: int, length: int) -> int:
    if forced_kernels():
        return 1
    sizes = sequences * ceil_div(width, CHANNELS.value), ceil_div(length, STEPS.value)
    return _choose_segments(*map(_two_leading_bits, sizes))


def _two_leading_bits(count: int) -> int:
    """Rounds down, so that similar sizes share a tuned answer."""
    dropped = max(0, count.bit_length() - 2)
    return count >> dropped << dropped


class Passes:
    """Forward and backward over `batch` x `groups` sequences, each cut into at most `segments`."""

    def __init__(
        self,
        batch: int,
        groups: int,
        width: int,
        length: int,
        *,
        segments: int,
        geometry: Any,
        options: Options,
        registers: int,
    ) -> None:
        chunks, self.blocks = ceil_div(length, STEPS.value), ceil_div(width, CHANNELS.value)
        span = ceil_div(chunks, segments)
        segments, programs = ceil_div(chunks, span), batch * groups * self.blocks
        self.parameter_parts = batch * segments
        self._summaries = programs * segments * 2 * CHANNELS.value * options.N if segments > 1 else 0

        fixed = {
            "sizes": Sizes(*map(disguise, (batch, groups, width, length // options.ALIGN, span, segments))),
            "geometry": geometry,
            "V": Options(*map(gl.constexpr, options)),
        }
        grid = programs, segments
        self._summarize = Launch(many_states_summarize, (programs, segments - 1), **fixed)
        self._forward = Launch(many_states_forward, grid, **fixed, maxnreg=_FORWARD_REGISTERS)
        self._backward = Launch(
            many_states_backward, grid, **fixed, maxnreg=registers, ptx_options=_KEEP_IN_REGISTERS
        )

    def forward(self, inputs: Any, y: Tensor, last_state: Tensor | None, saved: Tensor, plane: int) -> None:
        summaries = self._summarized(inputs, None, saved)
        self._forward(
            inputs=inputs,
            y_ptr=y,
            last_state_ptr=last_state,
            saved_ptr=saved,
            summaries_ptr=summaries,
            plane=plane,
        )

    def backward(
        self, inputs: Any, given: Given, saved: Tensor, plane: int, grads: Any, primed: bool = False
    ) -> None:
        summaries = self._summarized(inputs, given.dy, saved)
        self._backward(
            inputs=inputs,
            given=given,
            saved_ptr=saved,
            summaries_ptr=summaries,
            grads=grads,
            primed=int(primed),
            plane=plane,
        )

    def _summarized(self, inputs: Any, dy: Tensor | None, saved: Tensor) -> Tensor:
        if not self._summaries:
            return saved  # never read, but None would be another variant to compile
        summaries = saved.new_empty(self._summaries)
        self._summarize(inputs=inputs, dy_ptr=dy, summaries_ptr=summaries)
        return summaries
