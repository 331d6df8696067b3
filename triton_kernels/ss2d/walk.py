"""How a program walks a tile of the map in one direction, and what it reads on the way.

A walk advances all of a tile's lines (rows or columns) together, a pixel a step, for a block of
channels and a group of states, so the recurrence never leaves its thread. Blocks of values are
(states, lines, channels), with 1 where they do not vary. One line of one tile is a *segment*: a run
of consecutive steps of that direction's sequence.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from fastcrop.triton_kernels.common import dot
from fastcrop.triton_kernels.recurrence import decay_rate, softplus
from fastcrop.triton_kernels.ss2d.arguments import Inputs

TILE = tl.constexpr(16)


class Sizes(NamedTuple):
    """What a kernel is compiled for. The batch and the map's size are not among them."""

    D: Any
    R: Any
    N: Any
    P: Any  # padded width of a pixel's projection in one direction
    BLOCK_D: Any
    BLOCK_R: Any
    BLOCK_N: Any
    BLOCKS: Any  # of channels
    GROUPS: Any  # of states
    STAGES: Any  # of the software pipeline of backward's loads
    HUGE: Any  # whether a walk covers more than 2^31 elements of memory


class Parameters(NamedTuple):
    dt_weight: Any  # (rank, channels)
    dt_bias: Any
    rate: Any  # A in base 2
    skip: Any  # Ds for the first group of states, and zero for the others


class Walk(NamedTuple):
    direction: Any
    group: Any
    steps: Any
    map_start: Any  # (1, lines, channels): the first step's offsets in an array shaped like x
    map_stride: Any
    row_start: Any  # (lines,): the same in an array shaped like the projection
    row_stride: Any
    segment: Any  # (1, lines, 1): index in an (image, direction, segment) array
    channel: Any  # (1, 1, channels)
    state: Any  # (states, 1, 1)
    # Lines past the map's edge repeat the last real one, which spares the inputs' loads a mask.
    real_line: Any  # (lines,)
    real_channel: Any
    real_state: Any
    real_element: Any  # (1, lines, channels)


@triton.jit
def segments_per_direction(H: tl.tensor, W: tl.tensor) -> tl.tensor:
    return tl.maximum(H * tl.cdiv(W, TILE), W * tl.cdiv(H, TILE))


@triton.jit
def plan_walk(
    tile: tl.tensor,
    block: tl.tensor,
    direction: tl.tensor,
    group: tl.tensor,
    H: tl.tensor,
    W: tl.tensor,
    S: Sizes,
) -> Walk:
    tiles_down, tiles_across = tl.cdiv(H, TILE), tl.cdiv(W, TILE)
    image = (tile // (tiles_down * tiles_across)).to(tl.int64)
    tile_row, tile_column = tile // tiles_across % tiles_down, tile % tiles_across
    top, left = tile_row * TILE, tile_column * TILE
    rows, columns = tl.minimum(TILE, H - top), tl.minimum(TILE, W - left)

    by_row, forwards = direction % 2 == 0, direction < 2
    lines, steps = tl.where(by_row, rows, columns), tl.where(by_row, columns, rows)
    line, real_line = tl.minimum(tl.arange(0, TILE), lines - 1), tl.arange(0, TILE) < lines
    along, across = tl.where(by_row, 1, W), tl.where(by_row, W, 1)
    if S.HUGE:
        along, across = along.to(tl.int64), across.to(tl.int64)
    pixel = (image * H + top) * W + left + (line * across + tl.where(forwards, 0, (steps - 1) * along))
    stride = tl.where(forwards, along, -along)
    segment = tl.where(
        by_row, (top + line) * tiles_across + tile_column, (left + line) * tiles_down + tile_row
    )

    # Four channels a thread suit 16-bit and 32-bit accesses alike, so no value has to change threads.
    channel = tl.max_contiguous(block * S.BLOCK_D + tl.arange(0, S.BLOCK_D), 4)[None, None, :]
    state = group * S.BLOCK_N + tl.arange(0, S.BLOCK_N)[:, None, None]
    real_channel = (channel < S.D) | (S.D % S.BLOCK_D == 0)
    return Walk(
        direction,
        group,
        steps,
        pixel[None, :, None] * S.D + channel,
        stride * S.D,
        (pixel * 4 + direction) * S.P,
        stride * (4 * S.P),
        ((image * 4 + direction) * segments_per_direction(H, W) + segment)[None, :, None],
        channel,
        state,
        real_line,
        real_channel,
        (state < S.N) | (S.N % S.BLOCK_N == 0),
        real_line[None, :, None] & real_channel,
    )


@triton.jit
def load_map(ptr: tl.tensor, walk: Walk, t: tl.tensor, wanted: tl.tensor = True) -> tl.tensor:
    """Step t of an array shaped like x, in fp32; zeros outside the map, or if not wanted."""
    return tl.load(ptr + walk.map_start + t * walk.map_stride, walk.real_element & wanted, 0.0).to(tl.float32)


@triton.jit
def store_map(ptr: tl.tensor, walk: Walk, t: tl.tensor, values: tl.tensor) -> None:
    tl.store(ptr + walk.map_start + t * walk.map_stride, values, walk.real_element)


@triton.jit
def store_sum(
    sums_ptr: tl.tensor, result_ptr: tl.tensor, walk: Walk, t: tl.tensor, values: tl.tensor, last: tl.tensor
) -> None:
    """A sum over walks is kept in fp32, and rounded to the result's dtype once, by the last."""
    if last:
        store_map(result_ptr, walk, t, values)
    else:
        store_map(sums_ptr, walk, t, values)


@triton.jit
def states_at(ptr: tl.tensor, walk: Walk, S: Sizes) -> tuple:
    """Pointers and mask for the walk's segments in an array of shape (..., N, D)."""
    return ptr + (walk.segment * S.N + walk.state) * S.D + walk.channel, walk.real_element & walk.real_state


@triton.jit
def load_step(inputs: Inputs, walk: Walk, t: tl.tensor, S: Sizes) -> tuple:
    """x, the low-rank step, B and C at step t."""
    rows = inputs.projection + walk.row_start + t * walk.row_stride
    # Whole pieces of up to 8 load faster; what they hold past R meets zero weights.
    UNIT: tl.constexpr = 8 if S.P % 8 == 0 else 2 - S.P % 2
    rank = tl.arange(0, S.BLOCK_R)[None, :]
    low_rank = tl.load(rows[:, None] + rank, rank < (S.R + UNIT - 1) // UNIT * UNIT, 0.0)
    B_pointers = rows[None, :, None] + S.R + walk.state
    B, C = tl.load(B_pointers, walk.real_state, 0.0), tl.load(B_pointers + S.N, walk.real_state, 0.0)
    x = tl.load(inputs.x + walk.map_start + t * walk.map_stride, walk.real_channel, 0.0)
    return x.to(tl.float32), low_rank, B.to(tl.float32), C.to(tl.float32)


@triton.jit
def load_parameters(inputs: Inputs, walk: Walk, S: Sizes) -> Parameters:
    rank, channel = tl.arange(0, S.BLOCK_R)[:, None], tl.reshape(walk.channel, (1, S.BLOCK_D))
    weight_pointers = inputs.dt_weight + (walk.direction * S.D + channel) * S.R + rank
    dt_weight = tl.load(weight_pointers, (channel < S.D) & (rank < S.R), 0.0).to(inputs.x.dtype.element_ty)
    row = walk.direction * S.D + walk.channel
    dt_bias = tl.load(inputs.dt_bias + row, walk.real_channel, 0.0)
    A = -tl.exp(tl.load(inputs.A_logs + row * S.N + walk.state, walk.real_channel & walk.real_state, 0.0))
    skip = tl.load(inputs.Ds + row, walk.real_channel & (walk.group == 0), 0.0)
    return Parameters(dt_weight, dt_bias, decay_rate(A), skip)


@triton.jit
def step_size(low_rank: tl.tensor, dt_weight: tl.tensor, dt_bias: tl.tensor) -> tuple:
    """dt and its slope, both (1, lines, channels)."""
    return softplus(dot(low_rank, dt_weight)[None] + dt_bias, low_rank.dtype == tl.float32)
