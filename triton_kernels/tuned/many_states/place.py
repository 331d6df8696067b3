"""What a program covers, and where that lies in memory. With low_rank.py, this is all that knows which
operator is running.

For `ss2d` the groups are the four directions, and a kernel's `geometry` is a `Map`. For `selective_scan` it
is `Strides`. Offsets within a program's arrays are 32-bit.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from fastcrop.triton_kernels.common import reveal
from fastcrop.triton_kernels.selective_scan import arguments
from fastcrop.triton_kernels.tuned.many_states.layouts import (
    CHANNELS,
    STEPS,
    WARPS,
    indices,
    state_layout,
    tile_layout,
)
from fastcrop.triton_kernels.tuned.many_states.walker import owned

_PLANES = gl.constexpr(arguments.PLANES)
assert _PLANES.value * STEPS.value == arguments.CHUNK


class Options(NamedTuple):
    """What a kernel is compiled for."""

    N: Any
    EXACT: Any  # whether the inputs are fp32
    SOFTPLUS: Any = True
    GATED: Any = False
    ALIGN: Any = 1  # divides L and every stride, which arrive in this unit
    D: Any = 0  # these four are `ss2d`'s
    R: Any = 0
    P: Any = 0
    RANKS: Any = 0  # R, rounded up for the tensor cores


class Sizes(NamedTuple):
    """These and `geometry` are disguised, so that a new size compiles nothing."""

    batch: Any
    groups: Any
    width: Any  # channels in a group
    L: Any
    span: Any  # chunks in a segment
    segments: Any


class Map(NamedTuple):
    H: Any
    W: Any


class Walk(NamedTuple):
    """In one direction over a map, step t is at pixel origin + t stride - (t // H) rewind."""

    origin: Any
    stride: Any
    rewind: Any
    reciprocal: Any  # of H, in 32 bits


class Place(NamedTuple):
    image: Any
    group: Any
    sequence: Any  # image x groups + group
    block: Any  # of the group's channels
    channel: Any  # the block's first, as the parameters count them
    rows: Any  # channels from there to the group's end
    segment: Any
    first_chunk: Any
    end_chunk: Any
    sizes: Any
    geometry: Any  # `Strides` or a `Walk`


@gluon.jit
def size(disguised: gl.tensor) -> gl.tensor:
    return reveal(disguised).to(gl.int32)


@gluon.jit
def locate(disguised: Sizes, geometry: gl.tuple, segment: gl.tensor, V: Options) -> Place:
    batch, groups, width, units, span, segments = [size(number) for number in disguised]
    if V.RANKS:
        groups, width = 4, V.D
    sizes, blocks = (
        Sizes(batch, groups, width, units * V.ALIGN, span, segments),
        (width + CHANNELS - 1) // CHANNELS,
    )
    sequence, block = gl.program_id(0) // blocks, gl.program_id(0) % blocks
    image, group, first = (sequence // groups).to(gl.int64), sequence % groups, block * CHANNELS
    rows = CHANNELS if V.RANKS and V.D % CHANNELS == 0 else width - first
    first_chunk, end_chunk = segment * span, gl.minimum(segment * span + span, gl.cdiv(sizes.L, STEPS))
    return Place(
        image, group, sequence.to(gl.int64), block, group * width + first, rows,
        segment, first_chunk, end_chunk, sizes, _walk(geometry, group, sizes.L - 1) if V.RANKS else geometry,
    )  # fmt: skip


@gluon.jit
def _walk(size_of_map: Map, direction: gl.tensor, last: gl.tensor) -> Walk:
    by_column, reverse = direction & 1, direction >> 1
    way, reciprocal = 1 - 2 * reverse, 0xFFFFFFFF // size(size_of_map.H).to(gl.uint32)
    return Walk(
        reverse * last, way * (1 + by_column * (size(size_of_map.W) - 1)), way * by_column * last, reciprocal
    )


@gluon.jit
def positions(at: Place, chunk: gl.tensor, LAYOUT: gl.constexpr, V: Options) -> tuple:
    """Each step's position, which in a map is its pixel, and whether it comes before the end."""
    if V.RANKS:
        t, walk = chunk * STEPS + gl.arange(0, STEPS, gl.SliceLayout(0, tile_layout(True))), at.geometry
        column = gl.umulhi((t + 1).to(gl.uint32), walk.reciprocal).to(gl.int32)  # t // H, while t H < 2^32
        pixel = (walk.origin + t * walk.stride) + column * -walk.rewind
        pixel = gl.convert_layout(pixel, gl.SliceLayout(0, LAYOUT), assert_trivial=True)
        inside = gl.convert_layout(t < at.sizes.L, gl.SliceLayout(0, LAYOUT), assert_trivial=True)
        return pixel[None, :], inside[None, :]
    else:
        t = chunk * STEPS + gl.arange(0, STEPS, gl.SliceLayout(0, LAYOUT))[None, :]
        return t, t < at.sizes.L


@gluon.jit
def tile_rows(V: Options) -> gl.tensor:
    return indices(CHANNELS, STEPS, tile_layout(V.RANKS))[0]


@gluon.jit
def tile_mask(at: Place, chunk: gl.tensor, V: Options) -> gl.tensor:
    return positions(at, chunk, tile_layout(V.RANKS), V)[1] & (tile_rows(V) < at.rows)


@gluon.jit
def _map_tile(ptr: gl.tensor, plane: gl.tensor, at: Place, chunk: gl.tensor, V: Options) -> gl.tensor:
    pixel = positions(at, chunk, tile_layout(V.RANKS), V)[0]
    return (
        ptr
        + (plane * at.sizes.L * at.sizes.width + at.block * CHANNELS)
        + (pixel * at.sizes.width + tile_rows(V))
    )


@gluon.jit
def load_pixels(ptr: gl.tensor, at: Place, chunk: gl.tensor, V: Options) -> gl.tensor:
    """A tile of a (batch, H, W, D) map. Like every load here, it is zero past either end."""
    return gl.load(_map_tile(ptr, at.image, at, chunk, V), tile_mask(at, chunk, V), 0.0)


@gluon.jit
def load_steps(ptr: gl.tensor, strides: gl.tuple, at: Place, chunk: gl.tensor, V: Options) -> gl.tensor:
    """A tile of (batch, dim, L) sequences."""
    ptr += (at.image * reveal(strides[0]) + at.channel * reveal(strides[1])) * V.ALIGN
    offsets = tile_rows(V) * (size(strides[1]) * V.ALIGN) + positions(at, chunk, tile_layout(V.RANKS), V)[0]
    return gl.load(ptr + offsets, tile_mask(at, chunk, V), 0.0)


@gluon.jit
def load_dy(ptr: gl.tensor, at: Place, chunk: gl.tensor, V: Options) -> gl.tensor:
    if V.RANKS:
        return load_pixels(ptr, at, chunk, V)
    else:
        return load_steps(ptr, at.geometry.y, at, chunk, V)


@gluon.jit
def store_tile(ptr: gl.tensor, values: gl.tensor, at: Place, chunk: gl.tensor, V: Options) -> None:
    """Into (4, batch, H, W, D), or contiguous sequences."""
    if V.RANKS:
        pointers = _map_tile(ptr, at.group * at.sizes.batch + at.image, at, chunk, V)
    else:
        t = positions(at, chunk, tile_layout(V.RANKS), V)[0]
        pointers = ptr + first_row(at) * at.sizes.L + (tile_rows(V) * at.sizes.L + t)
    gl.store(pointers, values, tile_mask(at, chunk, V))


@gluon.jit
def first_row(at: Place) -> gl.tensor:
    """The program's first channel in a (batch, dim) array."""
    return at.sequence * at.sizes.width + at.block * CHANNELS


@gluon.jit
def projection_rows(
    ptr: gl.tensor,
    image: gl.tensor,
    at: Place,
    chunk: gl.tensor,
    ROWS: gl.constexpr,
    LAYOUT: gl.constexpr,
    V: Options,
) -> tuple:
    """Pointers to the first ROWS numbers of each step's projection, those rows, and the steps' mask."""
    row = indices(ROWS, STEPS, LAYOUT)[0]
    pixel, inside = positions(at, chunk, LAYOUT, V)
    return ptr + (image * at.sizes.L * 4 + at.group) * V.P + (pixel * (4 * V.P) + row), row, inside


@gluon.jit
def partial_image(at: Place) -> gl.tensor:
    """The program's index in the first two dimensions of d_projection's partial sums, (blocks, batch)."""
    return at.block * at.sizes.batch + at.image


@gluon.jit
def load_coefficients(inputs: gl.tensor, at: Place, chunk: gl.tensor, V: Options) -> tuple:
    """B and C, (state, step)."""
    if V.RANKS:
        B_ptr = inputs.projection + V.R
        B, _, inside = projection_rows(B_ptr, at.image, at, chunk, V.N, state_layout(V.N), V)
        return gl.load(B, inside, 0.0), gl.load(B + V.N, inside, 0.0)
    else:
        B = _load_states(inputs.B, at.geometry.B, at, chunk, V)
        return B, _load_states(inputs.C, at.geometry.C, at, chunk, V)


@gluon.jit
def _load_states(ptr: gl.tensor, strides: gl.tuple, at: Place, chunk: gl.tensor, V: Options) -> gl.tensor:
    ptr += (at.image * reveal(strides[0]) + at.group * reveal(strides[1])) * V.ALIGN
    t, inside = positions(at, chunk, state_layout(V.N), V)
    state = indices(V.N, STEPS, state_layout(V.N))[0]
    return gl.load(ptr + (state * (size(strides[2]) * V.ALIGN) + t), inside, 0.0)


@gluon.jit
def store_coefficients(
    grads: gl.tensor, dB: gl.tensor, dC: gl.tensor, at: Place, chunk: gl.tensor, V: Options
) -> None:
    """The block's share of B's and C's gradients."""
    if V.RANKS:
        B_ptr = grads.projection + V.R
        B, _, inside = projection_rows(B_ptr, partial_image(at), at, chunk, V.N, state_layout(V.N), V)
        C = B + V.N
    else:
        t, inside = positions(at, chunk, state_layout(V.N), V)
        state = indices(V.N, STEPS, state_layout(V.N))[0]
        B = (
            grads.coefficients
            + gl.program_id(0).to(gl.int64) * (2 * V.N) * at.sizes.L
            + (state * at.sizes.L + t)
        )
        C = B + V.N * at.sizes.L
    gl.store(B, dB, inside)
    gl.store(C, dC, inside)


@gluon.jit
def state_pointers(ptr: gl.tensor, row: gl.tensor, STRIDE: gl.tensor, at: Place, V: Options) -> tuple:
    """A walker's states and their mask, in an array whose rows, from `row`, are channels."""
    warp, channel, j = owned(V.N)
    return ptr + row * STRIDE * V.N + (channel * STRIDE * V.N + warp * (V.N // WARPS) + j), channel < at.rows


@gluon.jit
def saved_pointers(ptr: gl.tensor, plane: gl.tensor, at: Place, chunk: gl.tensor, V: Options) -> tuple:
    """Where the states that enter a chunk are kept, and their mask. `plane` is 0 in inference.

    A map's are (sequence, chunk, warp, channel, j). A sequence's are the operator's checkpoints.
    """
    if V.RANKS:
        warp, channel, j = owned(V.N)
        ptr += (at.sequence * gl.cdiv(at.sizes.L, STEPS) * at.sizes.width * WARPS + at.block * CHANNELS) * (
            V.N // WARPS
        )
        offsets = ((chunk * WARPS + warp) * at.sizes.width + channel) * (V.N // WARPS) + j
        return ptr + offsets, (channel < at.rows) & (plane > 0)
    else:
        pointers, real = state_pointers(ptr, first_row(at), gl.cdiv(at.sizes.L, _PLANES * STEPS), at, V)
        within, whole = chunk.to(gl.uint32) % _PLANES, chunk.to(gl.uint32) // _PLANES
        return pointers + (within.to(gl.int64) * plane + whole) * V.N, real & ((plane > 0) | (within == 0))


@gluon.jit
def partial_row(at: Place) -> gl.tensor:
    """The program's first channel in the parameters' partial sums, (batch x segments, dim)."""
    return (at.image * at.sizes.segments + at.segment) * (at.sizes.groups * at.sizes.width) + at.channel
