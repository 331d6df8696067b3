"""Running a launch: many programs at once, in lockstep, with the threads that branch away masked off."""

from collections import Counter

import numpy as np

from tests.simulator import arithmetic, transfers, warps
from tests.simulator.memory import GlobalMemory
from tests.simulator.threads import WARP, Threads

_INSTRUCTIONS = arithmetic.INSTRUCTIONS | transfers.INSTRUCTIONS | warps.INSTRUCTIONS
_THREADS_AT_ONCE = 4096  # enough to hide NumPy's cost for each call


def launch(kernel, grid, size, shared_bytes, parameters, storages):
    """Runs programs of `size` threads on the memory in `storages`, and returns counts of their work."""
    memory, counts = GlobalMemory(storages), Counter()
    programs, at_once = np.arange(np.prod(grid)), _THREADS_AT_ONCE // size
    with np.errstate(all="ignore"):
        for first in range(0, len(programs), at_once):
            threads = Threads(programs[first : first + at_once], grid, size, shared_bytes, parameters, memory)
            _run(kernel, threads)
            counts += threads.counts
    memory.write_back()
    return counts


def _run(kernel, threads):
    """The threads that are furthest behind go first, so that those ahead are joined where paths meet."""
    waiting = {0: np.ones(threads.count, bool)}  # by their next instruction
    while waiting:
        start = min(waiting)
        active = waiting.pop(start)
        for place, moved in _run_until_branch(kernel, threads, start, active, min(waiting, default=None)):
            if moved.any():
                waiting[place] = waiting.get(place, False) | moved


def _run_until_branch(kernel, threads, start, active, stop):
    """Returns where the `active` threads go next, as (place, mask) pairs."""
    mask = None if active.all() else active
    issued = WARP * int(active.reshape(-1, WARP).any(1).sum())
    for place in range(start, stop or len(kernel.code)):
        instruction = kernel.code[place]
        threads.counts["instructions"] += issued * (instruction.name != "mov")  # ptxas removes most of those
        chosen, threads.mask = active, mask
        if instruction.predicate:
            chosen = (threads.read(instruction.predicate, "pred") ^ instruction.negated) & active
            threads.mask = None if chosen.all() else chosen
        if instruction.name == "bra":
            return [(kernel.labels[instruction.operands[0]], chosen), (place + 1, active & ~chosen)]
        if instruction.name in ("ret", "exit"):
            return [(place + 1, active & ~chosen)]
        if chosen is active or chosen.any():
            _execute(threads, instruction)
        for register in instruction.last_use_of:
            threads.registers.pop(register, None)
    return [(stop, active)]


def _execute(threads, instruction):
    try:
        _INSTRUCTIONS[instruction.name](threads, instruction)
    except Exception as error:
        error.add_note(f"at {instruction.source}")
        raise
