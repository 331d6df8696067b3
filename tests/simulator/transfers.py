"""Instructions that move data between registers and memory."""

import numpy as np
from einops import rearrange

from tests.simulator.threads import TYPES


def _space(instruction):
    return "shared" if any(modifier.startswith("shared") for modifier in instruction.modifiers) else "global"


def _listed(registers):
    return registers if isinstance(registers, list) else [registers]


def load(threads, instruction):
    registers, address = _listed(instruction.operands[0]), instruction.operands[1]
    dtype, space, who = TYPES[instruction.type].stored, _space(instruction), threads.running()
    if instruction.modifiers[0].startswith("param"):
        bytes_read = slice(address.offset, address.offset + dtype.itemsize * len(registers))
        data = threads.parameters[threads.read(address.base, "u32")[who], bytes_read].view(dtype)
    else:
        addresses = threads.address(address, space)[who]
        data = threads.load(space, who, addresses, dtype.itemsize * len(registers)).view(dtype)
    threads.write_running(registers, data)


def store(threads, instruction):
    address, registers = instruction.operands[0], _listed(instruction.operands[1])
    dtype, space, who = TYPES[instruction.type].stored, _space(instruction), threads.running()
    data = np.stack([threads.bits(register, dtype) for register in registers], 1).take(who, 0)
    threads.store(space, who, threads.address(address, space)[who], data)


def copy_asynchronously(threads, instruction):
    """A copy spoils its destination at once, and fills it only when it is waited for."""
    action, groups = instruction.modifiers[1], threads.copies
    if action == "commit_group":
        groups.append([])
    elif action in ("wait_group", "wait_all"):
        if action == "wait_all":
            groups.append([])
        while len(groups) - 1 > int(*instruction.operands or ["0"]):
            for copy in groups.pop(0):
                threads.store("shared", *copy)
    else:
        target, source, size, *given = instruction.operands
        who, size = threads.running(), int(size, 0)
        lengths = threads.read(given[0], "u32")[who] if given else np.full(len(who), size)
        data, real = np.zeros((len(who), size), np.uint8), lengths > 0
        data[real] = threads.load("global", who[real], threads.address(source, "global")[who[real]], size)
        data[np.arange(size) >= lengths[:, None]] = 0
        targets = threads.address(target, "shared")[who]
        threads.store("shared", who, targets, np.full_like(data, 0xFF))
        groups[-1].append((who, targets, data))


def _matrix_rows(threads, address, matrices):
    """Eight lanes give the addresses of each 8 x 8 matrix's rows."""
    who = threads.running()
    who = who[threads.lane[who] < 8 * matrices]
    return who, threads.address(address, "shared")[who]


def _matrix_in_memory(instruction):
    return "(warp m column) row" if "trans" in instruction.modifiers else "(warp m row) column"


def load_matrices(threads, instruction):
    registers = _listed(instruction.operands[0])
    rows = threads.load("shared", *_matrix_rows(threads, instruction.operands[1], len(registers)), 16)
    pattern = f"{_matrix_in_memory(instruction)} -> m (warp row column)"
    data = rearrange(rows.view(np.uint16), pattern, m=len(registers), row=8, column=8)
    threads.write_running(registers, np.ascontiguousarray(data).view(np.uint32).T)


def store_matrices(threads, instruction):
    address, registers = instruction.operands[0], _listed(instruction.operands[1])
    data = np.stack([threads.read(register, "b32")[threads.running()] for register in registers])
    pattern = f"m (warp row column) -> {_matrix_in_memory(instruction)}"
    rows = rearrange(data.view(np.uint16), pattern, row=8, column=8)
    threads.store("shared", *_matrix_rows(threads, address, len(registers)), rows)


INSTRUCTIONS = {
    "ld": load,
    "st": store,
    "cp": copy_asynchronously,
    "ldmatrix": load_matrices,
    "stmatrix": store_matrices,
}
