"""What a program covers: a block of one group's channels, through one segment of one image's sequence.

For `ss2d` the groups are the four directions, and a kernel's `geometry` is a `Map`. For `selective_scan` it
is `Strides`.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from fastcrop.triton_kernels.common import reveal
from fastcrop.triton_kernels.tuned.many_states.layouts import CHANNELS, STEPS


class Options(NamedTuple):
    """What a kernel is compiled for."""

    N: Any
    EXACT: Any  # whether the inputs are fp32
    SOFTPLUS: Any = True
    GATED: Any = False
    ALIGN: Any = 1  # divides L and every stride, which arrive in this unit
    D: Any = 0  # these four are `ss2d`'s, so RANKS tells the operators apart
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
    sizes = Sizes(batch, groups, width, units * V.ALIGN, span, segments)
    blocks = (width + CHANNELS - 1) // CHANNELS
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
    stride = 1 + by_column * (size(size_of_map.W) - 1)
    return Walk(reverse * last, way * stride, way * by_column * last, reciprocal)
