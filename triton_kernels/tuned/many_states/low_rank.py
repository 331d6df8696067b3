"""`ss2d`'s step before softplus, delta = weights @ low_rank, and that product's gradients, on tensor cores.

The weights' rows are in an order that lands the product in `tile_layout` without moving it.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import mma_v2

from fastcrop.triton_kernels.tuned.many_states.layouts import (
    CHANNELS,
    ROWS,
    STEPS,
    indices,
    rows_of_pixels,
    tile_layout,
)
from fastcrop.triton_kernels.tuned.many_states.place import (
    Options,
    Place,
    partial_image,
    partial_row,
    projection_rows,
)
from fastcrop.triton_kernels.tuned.many_states.walker import tf32_part

_MMA = gl.constexpr(gl.NVMMADistributedLayout([2, 0], [2, 2], [16, 8]))


class Factors(NamedTuple):
    """In shared memory. fp16 is held as fp32, because a scaled loss can take d_delta past its range."""

    weights: Any  # (channel, rank)
    low_rank: Any  # (2, step, rank): chunks take turns, so backward can stage one while it finishes another
    d_delta: Any  # (channel, step)


@gluon.constexpr_function
def _swizzled(width: int, dtype: Any) -> Any:
    """Rows of `width` numbers, of which any eight can be read at once."""
    vector = 128 // dtype.primitive_bitwidth
    return gl.SwizzledSharedLayout(vector, max(1, 8 * vector // width), min(8, width // vector), [1, 0])


@gluon.jit
def _channel_of(row: gl.tensor) -> gl.tensor:
    return row // 16 * 16 + row % 8 * 2 + row // 8 % 2


@gluon.jit
def load_factors(inputs: gl.tensor, at: Place, V: Options) -> Factors:
    INPUT: gl.constexpr = inputs.x.dtype.element_ty
    HELD: gl.constexpr = gl.bfloat16 if gl.bfloat16 == INPUT else gl.float32
    row, rank = indices(CHANNELS, V.RANKS, ROWS)
    channel = _channel_of(row)
    weights = gl.load(
        inputs.dt_weight + ((at.channel + channel) * V.R + rank), (channel < at.rows) & (rank < V.R), 0.0
    )
    return Factors(
        gl.allocate_shared_memory(
            HELD, [CHANNELS, V.RANKS], _swizzled(V.RANKS, HELD), weights.to(INPUT).to(HELD)
        ),
        gl.allocate_shared_memory(HELD, [2, STEPS, V.RANKS], _swizzled(V.RANKS, HELD)),
        gl.allocate_shared_memory(HELD, [CHANNELS, STEPS], _swizzled(STEPS, HELD)),
    )


@gluon.jit
def load_low_rank(inputs: gl.tensor, at: Place, chunk: gl.tensor, V: Options) -> gl.tensor:
    """(rank, step). Vector loads run on past R, into B and C, which meet weights of zero."""
    pointers, rank, inside = projection_rows(
        inputs.projection, at.image, at, chunk, V.RANKS, rows_of_pixels(V.RANKS), V
    )
    return gl.load(pointers, inside & (rank < V.P), 0.0)


@gluon.jit
def _product(left: gl.tensor, right: gl.tensor, EXACT: gl.constexpr) -> gl.tensor:
    """Of two matrices in shared memory. For fp32, three TF32 products keep 21 bits."""
    PACKED: gl.constexpr = 32 // left.dtype.primitive_bitwidth
    a, b = left.load(gl.DotOperandLayout(0, _MMA, PACKED)), right.load(gl.DotOperandLayout(1, _MMA, PACKED))
    product = gl.zeros((a.shape[0], b.shape[1]), gl.float32, _MMA)
    if EXACT:
        product = mma_v2(a - tf32_part(a), b, mma_v2(a, b - tf32_part(b), product, "tf32"), "tf32")
    return mma_v2(a, b, product, "tf32")


@gluon.jit
def project(factors: Factors, low_rank: gl.tensor, chunk: gl.tensor, V: Options) -> gl.tensor:
    """delta, as a tile."""
    held = factors.low_rank.index(chunk & 1)
    held.store(low_rank.permute(1, 0).to(held.dtype))
    delta = _product(factors.weights, held.permute((1, 0)), V.EXACT)
    delta = delta.reshape(2, 2, 8, STEPS).permute(0, 2, 1, 3).reshape(CHANNELS, STEPS)
    return gl.convert_layout(delta, tile_layout(True), assert_trivial=True)


@gluon.jit
def hold_d_delta(factors: Factors, d_delta: gl.tensor) -> None:
    by_row = d_delta.reshape(2, 8, 2, STEPS).permute(0, 2, 1, 3).reshape(CHANNELS, STEPS)
    factors.d_delta.store(by_row.to(factors.d_delta.dtype))


@gluon.jit
def no_d_weights(V: Options) -> gl.tensor:
    return gl.zeros((CHANNELS, V.RANKS), gl.float32, _MMA)


@gluon.jit
def project_back(factors: Factors, grads: gl.tensor, at: Place, chunk: gl.tensor, V: Options) -> gl.tensor:
    """Stores the block's share of the low-rank step's gradient, and returns the chunk's of the weights'."""
    pointers, rank, inside = projection_rows(grads.projection, partial_image(at), at, chunk, V.RANKS, _MMA, V)
    d_low_rank = _product(factors.weights.permute((1, 0)), factors.d_delta, V.EXACT)
    gl.store(pointers, d_low_rank, inside & (rank < V.R))
    return _product(factors.d_delta, factors.low_rank.index(chunk & 1), V.EXACT)


@gluon.jit
def store_d_weights(grads: gl.tensor, d_weights: gl.tensor, at: Place, V: Options) -> None:
    row, rank = indices(CHANNELS, V.RANKS, _MMA)
    channel = _channel_of(row)
    gl.store(
        grads.dt_weight + partial_row(at) * V.R + (channel * V.R + rank),
        d_weights,
        (channel < at.rows) & (rank < V.R),
    )
