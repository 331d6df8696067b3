"""Instructions that a warp carries out together: shuffles, reductions and matrix products.

In a matrix's fragments the 32 lanes form eight groups of four, and a register holds `pair` numbers.
"""

import re

import numpy as np
from einops import rearrange

from tests.simulator.memory import BARRIER
from tests.simulator.threads import TYPES, WARP

_REDUCTIONS = {
    "add": np.add,
    "min": np.fmin,
    "max": np.fmax,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
}
_SWIZZLE_BYTES = {1: 128, 2: 64, 3: 32}
_CHUNK = 16  # bytes that a swizzle keeps together


def barrier(threads, instruction):
    if "warp" not in instruction.modifiers:
        threads.stamps[threads.running()] += BARRIER
        threads.counts["barriers"] += len(threads.running())


def shuffle(threads, instruction):
    target, values, distance, bounds, _ = instruction.operands
    lane, mode = threads.lane, instruction.modifiers[1]
    distance, bounds = threads.read(distance, "s32") & 31, threads.read(bounds, "s32")
    segment = bounds >> 8 & 31
    limit = lane & segment | bounds & 31 & ~segment
    source = {
        "bfly": lane ^ distance,
        "idx": lane & segment | distance & ~segment,
        "up": lane - distance,
        "down": lane + distance,
    }[mode]
    source = np.where(source >= limit if mode == "up" else source <= limit, source, lane)
    threads.write(target, threads.read(values, "b32")[threads.index - lane + source])


def reduce(threads, instruction):
    values = threads.read(instruction.operands[1], instruction.type).reshape(-1, WARP)
    totals = _REDUCTIONS[instruction.modifiers[1]].reduce(values, 1)
    threads.write(instruction.operands[0], totals.repeat(WARP), instruction.type)


def _fragments(threads, registers, type):
    """(register, thread, pair)"""
    values = [threads.read(register, type if type == "tf32" else f"{type}x2") for register in registers]
    return np.array(values, np.float64).reshape(len(registers), threads.count, -1)


def _left_matrix(threads, registers, type):
    pattern = "(k half) (warp group lane) pair -> warp (half group) (k lane pair)"
    return rearrange(_fragments(threads, registers, type), pattern, half=2, group=8, lane=4)


def _accumulate(threads, targets, product, addends, keep=True):
    pattern = "warp (half group) (n lane pair) -> (n half pair) (warp group lane)"
    sums = rearrange(product, pattern, half=2, lane=4, pair=2)
    sums += np.where(keep, [threads.read(register, "f32") for register in addends], 0)
    for register, values in zip(targets, sums.astype(np.float32), strict=True):
        threads.write(register, values)


def matrix_product(threads, instruction):
    (targets, left, right, addends), type = instruction.operands, instruction.modifiers[-2]
    pattern = "k (warp group lane) pair -> warp (k lane pair) group"
    right = rearrange(_fragments(threads, right, type), pattern, group=8, lane=4)
    _accumulate(threads, targets, _left_matrix(threads, left, type) @ right, addends)


def _shared_matrix(threads, descriptor, first_row, rows, type, transposed):
    """For each warp, (rows, K) of the matrix in shared memory that a wgmma descriptor names."""
    leaders, size = threads.running()[::WARP], TYPES[type].stored.itemsize
    fields = threads.read(descriptor, "s64")[leaders, None, None]
    start, leading, stride = ((fields >> shift & 0x3FFF) << 4 for shift in (0, 16, 32))
    swizzle = _SWIZZLE_BYTES[fields.item(0) >> 62 & 3]
    first_row = np.broadcast_to(first_row, threads.count)[leaders, None, None]
    if transposed:
        k, byte = np.arange(32 // size)[:, None], first_row * size + np.arange(0, rows * size, _CHUNK)
        addresses = start + byte % swizzle + byte // swizzle * leading + k % 8 * swizzle + k // 8 * stride
    else:
        row, byte = first_row + np.arange(rows)[:, None], np.arange(0, 32, _CHUNK)
        addresses = start + row // 8 * stride + row % 8 * swizzle + byte
    addresses ^= (addresses >> 7 & swizzle // _CHUNK - 1) << 4
    data = threads.load("shared", leaders.repeat(addresses[0].size), addresses.ravel(), _CHUNK)
    values = TYPES[type].decode(data.view(TYPES[type].stored)).reshape(*addresses.shape[:2], -1)
    matrices = np.zeros((threads.count // WARP, rows, 32 // size))
    matrices[leaders // WARP] = values.swapaxes(1, 2) if transposed else values
    return matrices


def warp_group_product(threads, instruction):
    """It completes at once here, so a missing wait goes unnoticed."""
    if instruction.modifiers[0] != "mma_async":
        return
    (targets, left, right, keep, _, _, *transposed), type = instruction.operands, instruction.type
    columns = int(re.search(r"n(\d+)", instruction.modifiers[3])[1])
    *_, left_transposed, right_transposed = 0, 0, *map(int, transposed)
    if isinstance(left, list):
        left = _left_matrix(threads, left, type)
    else:
        left = _shared_matrix(threads, left, 16 * (threads.warp % 4), 16, type, left_transposed)
    right = _shared_matrix(threads, right, 0, columns, type, right_transposed)
    _accumulate(threads, targets, left @ right.swapaxes(1, 2), targets, threads.read(keep, "pred"))


INSTRUCTIONS = {
    "bar": barrier,
    "barrier": barrier,
    "fence": lambda *_: None,
    "shfl": shuffle,
    "redux": reduce,
    "mma": matrix_product,
    "wgmma": warp_group_product,
}
