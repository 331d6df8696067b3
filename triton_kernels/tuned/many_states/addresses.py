"""Where a program's numbers lie in memory. Offsets within its own part of an array are 32-bit.

Every load is zero past the end of the sequence and of the group's channels.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from fastcrop.triton_kernels.common import reveal
from fastcrop.triton_kernels.selective_scan import arguments
from fastcrop.triton_kernels.tuned.common import indices
from fastcrop.triton_kernels.tuned.many_states.layouts import (
    CHANNELS,
    STEPS,
    WARPS,
    state_layout,
    tile_layout,
)
from fastcrop.triton_kernels.tuned.many_states.place import Options, Place, size
from fastcrop.triton_kernels.tuned.many_states.walker import owned

_PLANES = gl.constexpr(arguments.PLANES)
assert _PLANES.value * STEPS.value == arguments.CHUNK


@gluon.jit
def _pixels(at: Place, chunk: gl.tensor, LAYOUT: gl.constexpr) -> tuple:
    """Each step's pixel, and whether it comes before the end."""
    t, walk = chunk * STEPS + gl.arange(0, STEPS, gl.SliceLayout(0, tile_layout(True))), at.geometry
    column = gl.umulhi((t + 1).to(gl.uint32), walk.reciprocal).to(gl.int32)  # t // H, while t H < 2^32
    pixel = (walk.origin + t * walk.stride) + column * -walk.rewind
    pixel = gl.convert_layout(pixel, gl.SliceLayout(0, LAYOUT), assert_trivial=True)
    inside = gl.convert_layout(t < at.sizes.L, gl.SliceLayout(0, LAYOUT), assert_trivial=True)
    return pixel[None, :], inside[None, :]


@gluon.jit
def _in_map(ptr: gl.tensor, image: gl.tensor, at: Place, chunk: gl.tensor, V: Options) -> gl.tensor:
    pixel = _pixels(at, chunk, tile_layout(True))[0]
    return ptr + (image * at.sizes.L * V.D + at.block * CHANNELS) + (pixel * V.D + tile_rows(V))


@gluon.jit
def in_projection(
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
    pixel, inside = _pixels(at, chunk, LAYOUT)
    return ptr + (image * at.sizes.L * 4 + at.group) * V.P + (pixel * (4 * V.P) + row), row, inside


@gluon.jit
def _runs(chunk: gl.tensor, LAYOUT: gl.constexpr, RUN: gl.constexpr) -> tuple:
    """A sequence's steps, as the start of each thread's run and the constant distances from it. Apart,
    they cost one address for a run even when it is loaded a number at a time."""
    step = gl.arange(0, STEPS, gl.SliceLayout(0, LAYOUT))[None, :]
    return chunk * STEPS + step // RUN * RUN, step % RUN


@gluon.jit
def _in_channels(ptr: gl.tensor, stride: gl.tensor, chunk: gl.tensor, V: Options) -> gl.tensor:
    start, distance = _runs(chunk, tile_layout(False), 4)
    return ptr + (tile_rows(V) * stride + start) + distance


@gluon.jit
def _in_states(ptr: gl.tensor, stride: gl.tensor, at: Place, chunk: gl.tensor, V: Options) -> tuple:
    start, distance = _runs(chunk, state_layout(V.N), 2)
    state = indices(V.N, STEPS, state_layout(V.N))[0]
    return ptr + (state * stride + start) + distance, (0 if V.ALIGN > 1 else distance) < at.sizes.L - start


@gluon.jit
def tile_rows(V: Options) -> gl.tensor:
    return indices(CHANNELS, STEPS, tile_layout(V.RANKS))[0]


@gluon.jit
def tile_mask(at: Place, chunk: gl.tensor, V: Options) -> gl.tensor:
    real = tile_rows(V) < at.rows
    if V.RANKS:
        return _pixels(at, chunk, tile_layout(True))[1] & real
    else:
        start, distance = _runs(chunk, tile_layout(False), 4)
        return (0 if V.ALIGN > 1 else distance) < gl.where(real, at.sizes.L, 0) - start


@gluon.jit
def load_pixels(ptr: gl.tensor, at: Place, chunk: gl.tensor, V: Options) -> gl.tensor:
    """A tile of a (batch, H, W, D) map."""
    return gl.load(_in_map(ptr, at.image, at, chunk, V), tile_mask(at, chunk, V), 0.0)


@gluon.jit
def load_steps(ptr: gl.tensor, strides: gl.tuple, at: Place, chunk: gl.tensor, V: Options) -> gl.tensor:
    """A tile of (batch, dim, L) sequences."""
    ptr += (at.image * reveal(strides[0]) + at.channel * reveal(strides[1])) * V.ALIGN
    return gl.load(_in_channels(ptr, size(strides[1]) * V.ALIGN, chunk, V), tile_mask(at, chunk, V), 0.0)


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
        pointers = _in_map(ptr, at.group * at.sizes.batch + at.image, at, chunk, V)
    else:
        pointers = _in_channels(ptr + first_row(at) * at.sizes.L, at.sizes.L, chunk, V)
    gl.store(pointers, values, tile_mask(at, chunk, V))


@gluon.jit
def load_coefficients(inputs: gl.tensor, at: Place, chunk: gl.tensor, V: Options) -> tuple:
    """B and C, (state, step)."""
    if V.RANKS:
        B, _, inside = in_projection(inputs.projection + V.R, at.image, at, chunk, V.N, state_layout(V.N), V)
        return gl.load(B, inside, 0.0), gl.load(B + V.N, inside, 0.0)
    else:
        B = _load_states(inputs.B, at.geometry.B, at, chunk, V)
        return B, _load_states(inputs.C, at.geometry.C, at, chunk, V)


@gluon.jit
def _load_states(ptr: gl.tensor, strides: gl.tuple, at: Place, chunk: gl.tensor, V: Options) -> gl.tensor:
    ptr += (at.image * reveal(strides[0]) + at.group * reveal(strides[1])) * V.ALIGN
    pointers, inside = _in_states(ptr, size(strides[2]) * V.ALIGN, at, chunk, V)
    return gl.load(pointers, inside, 0.0)


@gluon.jit
def store_coefficients(
    grads: gl.tensor, dB: gl.tensor, dC: gl.tensor, at: Place, chunk: gl.tensor, V: Options
) -> None:
    """The block's share of B's and C's gradients."""
    if V.RANKS:
        first = grads.projection + V.R
        B, _, inside = in_projection(first, partial_image(at), at, chunk, V.N, state_layout(V.N), V)
        C = B + V.N
    else:
        first = grads.coefficients + gl.program_id(0).to(gl.int64) * (2 * V.N) * at.sizes.L
        B, inside = _in_states(first, at.sizes.L, at, chunk, V)
        C = B + V.N * at.sizes.L
    gl.store(B, dB, inside)
    gl.store(C, dC, inside)


@gluon.jit
def state_pointers(ptr: gl.tensor, row: gl.tensor, stride: gl.tensor, at: Place, V: Options) -> tuple:
    """A walker's states and their mask, where channels, from `row`, are `stride` times N apart."""
    warp, channel, j = owned(V.N)
    return ptr + row * stride * V.N + (channel * stride * V.N + warp * (V.N // WARPS) + j), channel < at.rows


@gluon.jit
def saved_pointers(ptr: gl.tensor, plane: gl.tensor, at: Place, chunk: gl.tensor, V: Options) -> tuple:
    """Where the states that enter a chunk are kept, and their mask. `plane` is 0 in inference.

    A map's are (sequence, chunk, warp, channel, j). A sequence's are the operator's checkpoints.
    """
    if V.RANKS:
        warp, channel, j = owned(V.N)
        ptr += (at.sequence * gl.cdiv(at.sizes.L, STEPS) * (WARPS * V.D) + at.block * CHANNELS) * (
            V.N // WARPS
        )
        offsets = ((chunk * WARPS + warp) * V.D + channel) * (V.N // WARPS) + j
        return ptr + offsets, (channel < at.rows) & (plane > 0)
    else:
        pointers, real = state_pointers(ptr, first_row(at), gl.cdiv(at.sizes.L, _PLANES * STEPS), at, V)
        within, whole = chunk.to(gl.uint32) % _PLANES, chunk.to(gl.uint32) // _PLANES
        return pointers + (within.to(gl.int64) * plane + whole) * V.N, real & ((plane > 0) | (within == 0))


@gluon.jit
def first_row(at: Place) -> gl.tensor:
    """The program's first channel in a (batch, dim) array."""
    return at.sequence * at.sizes.width + at.block * CHANNELS


@gluon.jit
def partial_image(at: Place) -> gl.tensor:
    """The program's index in the first two dimensions of d_projection's partial sums, (blocks, batch)."""
    return at.block * at.sizes.batch + at.image


@gluon.jit
def partial_row(at: Place) -> gl.tensor:
    """The program's first channel in the parameters' partial sums, (batch x segments, dim)."""
    return (at.image * at.sizes.segments + at.segment) * (at.sizes.groups * at.sizes.width) + at.channel
