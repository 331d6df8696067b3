"""What the two scans share: the step size, and chaining the summaries of pieces of a sequence."""

from typing import NamedTuple

import triton
import triton.language as tl

from fastcrop.triton_kernels.common import LOG2_E


class Carry(NamedTuple):
    """The configuration of a kernel that calls `chain`."""

    lanes: int  # states in a program
    batched: int  # summaries loaded at once
    warps: int


@triton.jit
def softplus(z: tl.tensor, PRECISE: tl.constexpr, ROUGH: tl.constexpr = False) -> tuple:
    """max(z, 0) + log1p(exp(-|z|)), and its slope.

    A polynomial log1p keeps the tiny steps that log(1 + e) rounds away, and spares the special-function
    unit. Its relative error is 2e-7 if PRECISE, and otherwise 6e-5, where 16 bits round by 5e-4 or more.
    ROUGH makes it 4e-4, for a z that comes from a product in bf16 and so errs by ten times that.
    """
    e = tl.exp2(tl.abs(z) * -LOG2_E)
    if PRECISE:
        high = ((-0.00853918483 * e + 0.0440895475) * e - 0.107681594) * e + 0.177452329
        log1p_over_e = (((high * e - 0.244954596) * e + 0.332754791) * e - 0.499974053) * e + 0.999999806
    elif ROUGH:
        log1p_over_e = ((-0.07434385 * e + 0.25402721) * e - 0.48641569) * e + 0.99960733
    else:
        high = (0.041347195 * e - 0.157426987) * e + 0.306300781
        log1p_over_e = (high * e - 0.496977769) * e + 0.999943276
    dt = tl.maximum(z, 0.0) + e * log1p_over_e
    return dt, softplus_slope(z, dt)


@triton.jit
def softplus_slope(z: tl.tensor, dt: tl.tensor) -> tl.tensor:
    return tl.exp2((z - dt) * LOG2_E)


@triton.jit
def decay_rate(A: tl.tensor) -> tl.tensor:
    """A in base 2. It is kept finite, since backward multiplies it by states that have decayed to zero."""
    return tl.where(A < -1e30, -1e30, A) * LOG2_E


@triton.jit
def chain(
    spans: tl.tensor,
    states: tl.tensor,
    rate: tl.tensor,
    live: tl.tensor,
    count: tl.tensor,
    SPAN_STRIDE: tl.constexpr,
    STATE_STRIDE: tl.constexpr,
    BATCHED: tl.constexpr,
) -> None:
    """Replace, in place, what leaves each piece alone by what enters it in the whole sequence.

    A piece's span is its summed step, and `rate` is A in base 2. The pointers are to the first piece.
    """
    carried = tl.zeros_like(rate)
    while count > 0:
        # Loading a batch of segments before the first store pays the memory's latency once.
        summaries = ()  # type: tuple
        for i in tl.static_range(BATCHED):
            mask = live & (i < count)
            summaries += ((tl.load(spans + i * SPAN_STRIDE, mask), tl.load(states + i * STATE_STRIDE, mask)),)
        tl.debug_barrier()  # nothing makes the thread that overwrites a summary the one that loaded it
        for i in tl.static_range(BATCHED):
            tl.store(states + i * STATE_STRIDE, carried, live & (i < count))
            carried = tl.exp2(summaries[i][0] * rate) * carried + summaries[i][1]
        spans += BATCHED * SPAN_STRIDE
        states += BATCHED * STATE_STRIDE
        count -= BATCHED
