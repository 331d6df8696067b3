"""`ss2d`'s step before softplus, delta = weights @ low_rank, and that product's gradients, on tensor cores.

The weights' rows are in an order that lands the product in `tile_layout` without moving it.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from fastcrop.triton_kernels.tuned.common import indices
from fastcrop.triton_kernels.tuned.many_states.addresses import (
    in_projection,
    partial_image,
    partial_row,
)
from fastcrop.triton_kernels.tuned.many_states.layouts import (
    CHANNELS,
    ROWS,
    STEPS,
    WARPS,
    rows_of_pixels,
    tile_layout,
)
from fastcrop.triton_kernels.tuned.many_states.place import Options, Place
from fastcrop.triton_kernels.tuned.products import (
    accumulate,
    accumulator,
    operand,
    pieces,
    product,
    share,
    swizzled,
)

_MMA = gl.constexpr(accumulator(CHANNELS.value, WARPS.value))


class Factors(NamedTuple):
    """In shared memory, each as a tuple of bf16 pieces. Unlike fp16, they hold a scaled loss's d_delta."""

    weights: Any  # (channel, rank)
    low_rank: Any  # (2, step, rank): chunks take turns, so backward can stage one while it finishes another
    d_delta: Any  # (channel, step)


@gluon.jit
def _channel_of(row: gl.tensor) -> gl.tensor:
    return row // 16 * 16 + row % 8 * 2 + row // 8 % 2


@gluon.jit
def load_factors(inputs: gl.tensor, at: Place, V: Options) -> Factors:
    COUNT: gl.constexpr = 3 if V.EXACT else 2 if inputs.x.dtype.element_ty == gl.float16 else 1
    row, rank = indices(CHANNELS, V.RANKS, ROWS)
    channel = _channel_of(row)
    real = (channel < at.rows) & (rank < V.R)
    weights = pieces(
        gl.load(inputs.dt_weight + ((at.channel + channel) * V.R + rank), real, 0.0), gl.float32, COUNT
    )
    RANKS: gl.constexpr = swizzled(V.RANKS, gl.bfloat16)
    return Factors(
        [share(piece) for piece in weights],
        [gl.allocate_shared_memory(gl.bfloat16, [2, STEPS, V.RANKS], RANKS) for _ in weights],
        [
            gl.allocate_shared_memory(gl.bfloat16, [CHANNELS, STEPS], swizzled(STEPS, gl.bfloat16))
            for _ in weights
        ],
    )


@gluon.jit
def load_low_rank(inputs: gl.tensor, at: Place, chunk: gl.tensor, V: Options) -> gl.tensor:
    """(rank, step). Vector loads run on past R, into B and C, which meet weights of zero."""
    pointers, rank, inside = in_projection(
        inputs.projection, at.image, at, chunk, V.RANKS, rows_of_pixels(V.RANKS), V
    )
    return gl.load(pointers, inside & (rank < V.P), 0.0)


@gluon.jit
def _hold(shared: gl.tuple, values: gl.tensor) -> None:
    parts = (
        pieces(values.to(gl.float32), gl.float32, len(shared))
        if len(shared) > 1
        else (values.to(gl.bfloat16),)
    )
    for i in gl.static_range(len(shared)):
        shared[i].store(parts[i])


@gluon.jit
def _operand(shared: gl.tuple, SIDE: gl.constexpr, TRANSPOSED: gl.constexpr = False) -> gl.tuple:
    return [(piece.permute((1, 0)) if TRANSPOSED else piece).load(operand(SIDE, _MMA)) for piece in shared]


@gluon.jit
def project(factors: Factors, low_rank: gl.tensor, chunk: gl.tensor) -> gl.tensor:
    """delta, as a tile."""
    held = [piece.index(chunk & 1) for piece in factors.low_rank]
    _hold(held, low_rank.permute(1, 0))
    zeros = gl.zeros((CHANNELS, STEPS), gl.float32, _MMA)
    delta = product(_operand(factors.weights, 0), _operand(held, 1, True), zeros)
    delta = delta.reshape(2, 2, 8, STEPS).permute(0, 2, 1, 3).reshape(CHANNELS, STEPS)
    return gl.convert_layout(delta, tile_layout(True), assert_trivial=True)


@gluon.jit
def hold_d_delta(factors: Factors, d_delta: gl.tensor) -> None:
    _hold(factors.d_delta, d_delta.reshape(2, 8, 2, STEPS).permute(0, 2, 1, 3).reshape(CHANNELS, STEPS))


@gluon.jit
def no_d_weights(V: Options) -> gl.tensor:
    return gl.zeros((CHANNELS, V.RANKS), gl.float32, _MMA)


@gluon.jit
def project_back(
    factors: Factors, d_weights: gl.tensor, grads: gl.tensor, at: Place, chunk: gl.tensor, V: Options
) -> gl.tensor:
    """Stores the block's share of the low-rank step's gradient, and returns d_weights with this chunk's."""
    pointers, rank, inside = in_projection(grads.projection, partial_image(at), at, chunk, V.RANKS, _MMA, V)
    zeros = gl.zeros((V.RANKS, STEPS), gl.float32, _MMA)
    d_low_rank = product(_operand(factors.weights, 0, True), _operand(factors.d_delta, 1), zeros)
    gl.store(pointers, d_low_rank, inside & (rank < V.R))
    held = [piece.index(chunk & 1) for piece in factors.low_rank]
    return accumulate(_operand(factors.d_delta, 0), _operand(held, 1), d_weights)


@gluon.jit
def store_d_weights(grads: gl.tensor, d_weights: gl.tensor, at: Place, V: Options) -> None:
    row, rank = indices(CHANNELS, V.RANKS, _MMA)
    channel = _channel_of(row)
    gl.store(
        grads.dt_weight + partial_row(at) * V.R + (channel * V.R + rank),
        d_weights,
        (channel < at.rows) & (rank < V.R),
    )
