"""A linear recurrence over a chunk whose steps run along memory.

A thread holds a *run* of eight consecutive steps, which it loads at once and walks by itself. Only
each run's summary crosses lanes: three rounds of shuffles for 64 steps, where a plain parallel scan
makes them for every step. Blocks are (channels, steps).
"""

import triton
import triton.language as tl
from triton.language.target_info import is_hip

from fastcrop.triton_kernels.selective_scan import arguments

CHUNK = tl.constexpr(arguments.CHUNK)
RUN = tl.constexpr(8)
RUNS = tl.constexpr(CHUNK.value // RUN.value)


@triton.jit
def _steps_of(block: tl.tensor) -> tuple:
    """Each step of the runs, or of pieces of them, as a block of its own. This moves no data."""
    if block.shape[1] == RUNS:
        return (block,)
    else:
        even, odd = tl.split(tl.reshape(block, (block.shape[0], block.shape[1] // 2, 2)))
        evens, odds = _steps_of(even), _steps_of(odd)
        both = ()  # type: tuple
        for i in tl.static_range(len(evens)):
            both += (evens[i], odds[i])
        return both


@triton.jit
def _block_of(s: tl.tensor) -> tl.tensor:
    even = tl.join(tl.join(s[0], s[4]), tl.join(s[2], s[6]))
    odd = tl.join(tl.join(s[1], s[5]), tl.join(s[3], s[7]))
    return tl.reshape(tl.join(even, odd), (s[0].shape[0], CHUNK))


@triton.jit
def load_runs(rows: tl.tensor, first: tl.tensor, length: tl.tensor, ALIGN: tl.constexpr) -> tl.tensor:
    """The chunk from step `first` of `rows`, which are (channels, 1) pointers; zeros past `length`.

    Triton gives a thread only as many consecutive elements as one instruction loads. So a run that
    takes several is loaded piece by piece, or it would cross threads again for every state.
    """
    WIDTH: tl.constexpr = min(ALIGN, 128 // rows.dtype.element_ty.primitive_bitwidth)
    column = tl.arange(0, RUNS * WIDTH)[None, :]
    if WIDTH == RUN:
        return tl.load(rows + (first + column), first + column < length, 0.0).to(tl.float32)
    else:
        t = first + column // WIDTH * RUN + column % WIDTH
        loaded = ()  # type: tuple
        for i in tl.static_range(0, RUN, WIDTH):
            pointers, mask = tl.broadcast(rows + t + i, t < length - i)
            if WIDTH == 1:
                pointers, mask = _flat(pointers), _flat(mask)
            loaded += _steps_of(tl.reshape(tl.load(pointers, mask, 0.0), (rows.shape[0], RUNS * WIDTH)))
        return _block_of(loaded).to(tl.float32)


@triton.jit
def run_indices() -> tl.tensor:
    return tl.arange(0, RUNS)[None, :]


@triton.jit
def store_runs(pointers: tl.tensor, values: tl.tensor, mask: tl.tensor) -> None:
    """Store the columns of `values`, (channels, runs), that `mask` picks, from the threads that hold them."""
    pointers, mask = tl.broadcast(pointers, mask)
    tl.store(_flat(pointers), _flat(values), _flat(mask))


@triton.jit
def _flat(block: tl.tensor) -> tl.tensor:
    """Where neither axis is contiguous, Triton 3.6 would lay lanes along the first."""
    if is_hip():  # AMD's compiler cannot reshape pointers
        return block
    else:
        return tl.reshape(block, (block.numel,))


@triton.jit
def sum_runs(block: tl.tensor) -> tl.tensor:
    return tl.sum(tl.reshape(block, (block.shape[0], RUNS, RUN)), 2)


@triton.jit
def _earlier(values: tl.tensor, DISTANCE: tl.constexpr, REVERSE: tl.constexpr) -> tuple:
    """The values of the run DISTANCE back in the scan's order, and whether there is one."""
    run = run_indices() + (DISTANCE if REVERSE else -DISTANCE)
    return tl.gather(values, tl.broadcast_to(run & (RUNS - 1), values.shape), 1), (run >= 0) & (run < RUNS)


@triton.jit
def scan_chunk(
    decay: tl.tensor, run_decay: tl.tensor, drive: tl.tensor, entering: tl.tensor, REVERSE: tl.constexpr
) -> tuple:
    """s = decay s + drive, from s = `entering` (channels, 1). `run_decay` is each run's product of decays.

    Returns s just before each step, and s after each run, (channels, runs).
    """
    decays, drives = _steps_of(decay), _steps_of(drive)
    after = drives[RUN - 1 if REVERSE else 0]
    for i in tl.static_range(1, RUN):
        after = decays[RUN - 1 - i if REVERSE else i] * after + drives[RUN - 1 - i if REVERSE else i]

    for level in tl.static_range(3):
        other, exists = _earlier(after, 1 << level, REVERSE)
        after = tl.where(exists, run_decay * other + after, after)
        run_decay = tl.where(exists, run_decay * _earlier(run_decay, 1 << level, REVERSE)[0], run_decay)
    after += run_decay * entering

    other, exists = _earlier(after, 1, REVERSE)
    before = (tl.where(exists, other, entering),)  # type: tuple
    for i in tl.static_range(RUN - 1):
        if REVERSE:
            before = (decays[RUN - 1 - i] * before[0] + drives[RUN - 1 - i],) + before  # noqa: RUF005 (no * in Triton)
        else:
            before += (decays[i] * before[i] + drives[i],)
    return _block_of(before), after
