"""Several programs that run in lockstep. A register is an array with an entry for each thread."""

from collections import Counter
from collections.abc import Callable
from functools import cache, lru_cache
from typing import NamedTuple

import numpy as np

from tests.simulator.memory import SharedMemory, stamps

WARP = 32
_UNDEFINED = 0x7FC07FC07FC07FC0  # NaN in every float type


class Type(NamedTuple):
    stored: np.dtype
    decode: Callable = np.asarray  # to numbers that NumPy computes with
    encode: Callable | None = None  # back, where a cast would not do


def _from_bf16(bits):
    return (bits.view(np.uint16).astype(np.uint32) << 16).view(np.float32)


def _to_bf16(values):
    bits = values.astype(np.float32).view(np.uint32)
    nearest_even = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
    return np.where(np.isnan(values), 0x7FFF, nearest_even).astype(np.uint16)


def _pair(stored, half):
    """Two numbers in a register decode to an array of twice the length."""
    return Type(np.dtype(stored), lambda bits: bits.view(half), lambda pairs: pairs.astype(half).view(stored))


TYPES = {
    **{
        f"{letter}{8 * size}": Type(np.dtype(f"{kind}{size}"))
        for letter, kind in zip("busf", "uuif", strict=True)
        for size in (1, 2, 4, 8)
        if (kind, size) != ("f", 1)
    },
    "pred": Type(np.dtype(bool)),
    "tf32": Type(np.dtype(np.uint32), lambda bits: (bits & 0xFFFFE000).view(np.float32)),
    "bf16": Type(np.dtype(np.uint16), _from_bf16, _to_bf16),
    "bf16x2": Type(np.dtype(np.uint32), _from_bf16, lambda pairs: _to_bf16(pairs).view(np.uint32)),
    "s16x2": _pair(np.uint32, np.int16),
    "u16x2": _pair(np.uint32, np.uint16),
    "f16x2": _pair(np.uint32, np.float16),
    "f32x2": _pair(np.uint64, np.float32),
}


def encode(values, type):
    stored, _, encoder = TYPES[type]
    return encoder(values) if encoder else values.astype(stored, copy=False)


def reinterpret(values, dtype):
    """The same bits. A narrow integer widens by its sign, and a wide register gives its low bits."""
    if values.itemsize == dtype.itemsize:
        return values.view(dtype)
    if values.dtype.kind == "f":
        values = values.view(f"u{values.itemsize}")
    return values.astype(bool if dtype.kind == "b" else f"u{dtype.itemsize}").view(dtype)


class Threads:
    def __init__(self, programs, grid, size, shared_bytes, parameters, global_memory):
        """`programs` numbers them within the grid, and each has `size` threads."""
        self.count = len(programs) * size
        self.index = np.arange(self.count)
        self.slot, thread = np.divmod(self.index, size)  # a slot is a program's place among these
        self.lane, self.warp = thread % WARP, thread // WARP
        self.stamps = stamps(programs[self.slot], self.warp)
        self.mask = None  # the threads that run this instruction, unless all do
        self.parameters = np.array([list(value.ljust(8, b"\0")) for value in parameters.values()], np.uint8)
        self.counts = Counter()
        self.memories = {"global": global_memory, "shared": SharedMemory(len(programs), shared_bytes)}
        self.copies = [[]]  # cp.async's groups; the last is not yet committed

        special = {"%tid.x": thread, "%ntid.x": size, "%laneid": self.lane, "global_smem": 0}
        places = np.unravel_index(programs[self.slot], grid, order="F")
        for axis, place, extent in zip("xyz", places, grid, strict=True):
            special |= {f"%ctaid.{axis}": place, f"%nctaid.{axis}": extent}
        special |= {name: number for number, name in enumerate(parameters)}  # a parameter's address
        self.registers = {name: np.full(self.count, value, np.uint32) for name, value in special.items()}

    def bits(self, operand, dtype):
        values = self.registers.get(operand)
        if values is None:
            return _constant(_literal(operand), dtype, self.count)
        return values if values.dtype is dtype else reinterpret(values, dtype)

    def read(self, operand, type):
        stored, decode, _ = TYPES[type]
        return decode(self.bits(operand, stored))

    def write(self, register, values, type=None):
        """Arrays are shared between registers, so none is ever changed in place."""
        if type:
            values = encode(values, type)
        if self.mask is not None and register in self.registers:
            values = np.where(self.mask, values, self.bits(register, values.dtype))
        self.registers[register] = values

    def write_running(self, registers, data):
        """`data` has a row for each running thread, and a column for each register."""
        columns = np.full((len(registers), self.count * data.itemsize), 0xFF, np.uint8).view(data.dtype)
        columns.T[slice(None) if self.mask is None else self.running()] = data
        for register, values in zip(registers, columns, strict=True):
            self.write(register, values)

    def running(self):
        return self.index if self.mask is None else np.flatnonzero(self.mask)

    def address(self, operand, space):
        return (
            self.read(operand.base, "s32" if space == "shared" else "s64").astype(np.int64) + operand.offset
        )

    def load(self, space, who, addresses, size):
        """`size` bytes from each address, on behalf of the threads `who`."""
        self.counts[f"{space}_loaded"] += size * len(who)
        return self.memories[space].load(addresses, size, self.slot[who], self.stamps[who])

    def store(self, space, who, addresses, data):
        self.counts[f"{space}_stored"] += data.nbytes
        data = np.ascontiguousarray(data).view(np.uint8)
        self.memories[space].store(addresses, data, self.slot[who], self.stamps[who])


@lru_cache(4096)
def _constant(value, dtype, count):
    return reinterpret(np.full(count, value, np.uint64), dtype)


@cache
def _literal(text):
    if text[:2].lower() in ("0f", "0d"):
        return int(text[2:], 16)
    return int(text.rstrip("U"), 0) % 2**64 if text[0].isdigit() or text[0] == "-" else _UNDEFINED
