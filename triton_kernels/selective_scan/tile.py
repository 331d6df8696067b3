"""What a program covers, and how it reads a chunk of it.

A program takes a block of one group's channels through every chunk or, when the launch is `split`,
through one. `scan` is the operator's `Scan`, as pointers.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from fastcrop.triton_kernels.common import LOG2_E, reveal
from fastcrop.triton_kernels.recurrence import decay_rate, softplus
from fastcrop.triton_kernels.selective_scan.runs import CHUNK, load_runs


class Sizes(NamedTuple):
    """What a kernel is compiled for."""

    N: Any
    BLOCK: Any  # channels
    ALIGN: Any  # divides L and every stride, which arrive in this unit
    SOFTPLUS: Any
    PLANES: Any  # whether forward may have more planes of checkpoints to fill than one


class Tile(NamedTuple):
    image: Any
    group: Any
    block: Any  # within the group
    channel: Any  # (channels, 1); past the group's end, its last channel again
    real: Any  # (channels, 1)
    sequence: Any  # (channels, 1): index in a (batch, dim) array
    length: Any
    chunks: Any
    first_chunk: Any
    own_chunks: Any
    strides: Any


@triton.jit
def plan_tile(
    strides: tl.tensor, dim: tl.tensor, groups: tl.tensor, units: tl.tensor, split: tl.tensor, S: Sizes
) -> Tile:
    length, group_size = units * S.ALIGN, dim // groups
    chunks, blocks = tl.cdiv(length, CHUNK), tl.cdiv(group_size, S.BLOCK)
    pieces = tl.where(split != 0, chunks, 1)
    piece, program = tl.program_id(0) % pieces, tl.program_id(0) // pieces
    block, group, image = (
        program % blocks,
        program // blocks % groups,
        (program // blocks // groups).to(tl.int64),
    )
    member = block * S.BLOCK + tl.arange(0, S.BLOCK)[:, None]
    channel = group * group_size + tl.minimum(member, group_size - 1)
    real, sequence = member < group_size, image * dim + channel
    return Tile(
        image, group, block, channel, real, sequence, length, chunks, piece, chunks // pieces, strides
    )


@triton.jit
def steps_of_chunk(chunk: tl.tensor) -> tl.tensor:
    return chunk * CHUNK + tl.arange(0, CHUNK)[None, :]


@triton.jit
def load_channels(ptr: tl.tensor, strides: tl.tensor, tile: Tile, chunk: tl.tensor, S: Sizes) -> tl.tensor:
    """Steps past the end are zeros."""
    rows = (tile.image * reveal(strides[0]) + tile.channel * reveal(strides[1])) * S.ALIGN
    return load_runs(ptr + rows, chunk * CHUNK, tile.length, S.ALIGN)


@triton.jit
def load_state_row(
    ptr: tl.tensor, strides: tl.tensor, tile: Tile, n: tl.tensor, chunk: tl.tensor, S: Sizes
) -> tl.tensor:
    """B or C for state n, broadcast over the channels."""
    row = (
        tile.image * reveal(strides[0]) + tile.group * reveal(strides[1]) + n * reveal(strides[2])
    ) * S.ALIGN
    return load_runs(ptr + row + tl.zeros((1, 1), tl.int32), chunk * CHUNK, tile.length, S.ALIGN)


@triton.jit
def store_channels(ptr: tl.tensor, tile: Tile, chunk: tl.tensor, values: tl.tensor) -> None:
    t = steps_of_chunk(chunk)
    mask = tile.real & (t < tile.length)
    tl.store(ptr + (tile.sequence * tile.length) + t, values, mask)


@triton.jit
def load_step_size(scan: tl.tensor, tile: Tile, chunk: tl.tensor, S: Sizes) -> tuple:
    """dt and its slope. Both are zero past the end, which leaves the state as it is."""
    dt, slope = load_channels(scan.delta, tile.strides.delta, tile, chunk, S), 1.0
    if scan.delta_bias is not None:
        dt += tl.load(scan.delta_bias + tile.channel)
    if S.SOFTPLUS:
        dt, slope = softplus(dt, True)  # even in 16 bits, because A's and the bias's gradients are fp32
    inside = steps_of_chunk(chunk) < tile.length
    return tl.where(inside, dt, 0.0), tl.where(inside, slope, 0.0)


@triton.jit
def load_rate(scan: tl.tensor, tile: Tile, n: tl.tensor, S: Sizes) -> tl.tensor:
    """A in base 2, (channels, 1)."""
    return decay_rate(tl.load(scan.A + tile.channel * S.N + n))


@triton.jit
def load_last_adjoint(given: tl.tensor, tile: Tile, n: tl.tensor, chunk: tl.tensor, S: Sizes) -> tl.tensor:
    """What the last state's gradient sends into this chunk directly: zero for all but the last."""
    if given.d_last_state is None:
        return tl.zeros(tile.channel.shape, tl.float32)
    else:
        return tl.load(
            given.d_last_state + tile.sequence * S.N + n, tile.real & (chunk == tile.chunks - 1), 0.0
        )


@triton.jit
def load_ungated_dy(scan: tl.tensor, dy: tl.tensor, tile: Tile, chunk: tl.tensor, S: Sizes) -> tl.tensor:
    """The gradient before the gate; zero for channels that are not real, and so are all their gradients."""
    gradient = tl.where(tile.real, load_channels(dy, tile.strides.y, tile, chunk, S), 0.0)
    if scan.z is not None:
        z = load_channels(scan.z, tile.strides.z, tile, chunk, S)
        gradient *= z * sigmoid(z)
    return gradient


@triton.jit
def sigmoid(z: tl.tensor) -> tl.tensor:
    root = tl.rsqrt(1 + tl.exp2(z * -LOG2_E))  # one instruction, where a division is several
    return root * root
