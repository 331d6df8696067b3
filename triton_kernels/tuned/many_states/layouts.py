"""Which thread holds which number, and where it lies in shared memory.

A linear layout lists where each bit of a register's, a lane's and a warp's index moves (row, step).
"""

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

CHANNELS = gl.constexpr(32)  # in a program: one for each lane
WARPS = gl.constexpr(4)  # they share out the states
STEPS = gl.constexpr(16)  # in a chunk
HALF = gl.constexpr(8)  # of a chunk: the steps that a walker holds in registers

WALKER = gl.constexpr(gl.BlockedLayout([1, 1], [1, 32], [4, 1], [1, 0]))  # (warp, channel)
ROWS = gl.constexpr(gl.BlockedLayout([1, 4], [8, 4], [4, 1], [1, 0]))
UNSWIZZLED = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [1, 0]))

# Free of bank conflicts, whether a tile or a walker reads it.
_BANKS = [[0, 1], [0, 2], [0, 4], [2, 0], [4, 0], [1, 4], [8, 0], [16, 0], [0, 8]]
ONE_TILE = gl.constexpr(gl.SharedLinearLayout(_BANKS))
TILE_FOR_EACH_WARP = gl.constexpr(gl.SharedLinearLayout([*_BANKS, [32, 0], [64, 0]]))


@gluon.constexpr_function
def walker_registers(count: int) -> Any:
    """(warp, channel, register)."""
    return gl.BlockedLayout([1, 1, count], [1, 32, 1], [4, 1, 1], [2, 1, 0])


@gluon.constexpr_function
def tile_layout(ss2d: int) -> Any:
    """(channel, step). A thread's numbers are neighbours in memory: channels in a map, or else steps."""
    if ss2d:
        return rows_of_pixels(32)
    lanes = [[0, 4], [2, 0], [4, 0], [0, 8], [1, 0]]
    return gl.DistributedLinearLayout([[0, 1], [0, 2]], lanes, [[8, 0], [16, 0]], [], [32, 16])


@gluon.constexpr_function
def rows_of_pixels(rows: int) -> Any:
    """(row, step), with two steps to a thread as in a matrix product's result. Every layout that addresses
    a map deals out the steps this way, so a thread works out only two pixels for a chunk."""
    run = rows // 16
    registers = [[1 << bit, 0] for bit in range(run.bit_length() - 1)]
    lanes = [[0, 2], [0, 4], [run, 0], [2 * run, 0], [4 * run, 0]]
    return gl.DistributedLinearLayout([*registers, [0, 1]], lanes, [[0, 8], [8 * run, 0]], [], [rows, 16])


@gluon.constexpr_function
def state_layout(states: int) -> Any:
    """(state, step), for B, C and their gradients. The third lane bit picks another warp's state, which
    lies in other banks."""
    first = states // 4
    a, b, c = ([bit % states, 0] for bit in (1, 2, 4, 8) if bit != first)
    lanes = [[0, 2], [0, 4], [first, 0], a, b]
    return gl.DistributedLinearLayout([[0, 1]], lanes, [[0, 8], c], [], [states, 16])


@gluon.constexpr_function
def quad_sums_layout(states: int) -> Any:
    """For the (half, j, warp) x (quad, step, B or C) that `walker.sum_quads` leaves: a thread reads all
    the quads of its numbers in `state_layout`."""
    own = states // 4
    a, b, c = ([bit % states // own + bit % own * 4, 0] for bit in (1, 2, 4, 8) if bit != own)
    registers = [[0, 1], [0, 2], [0, 16], [0, 32], [0, 64]]
    lanes = [[0, 4], [0, 8], [1, 0], a, b]
    return gl.DistributedLinearLayout(registers, lanes, [[states, 0], c], [], [2 * states, 128])
