"""Global and shared memory, which refuse a bad address and notice a race between warps.

Every two bytes remember the stamp of their last write and read: the program, how many barriers it had
passed, and the warp. Two accesses race if one changes the bytes and no barrier orders them, whichever came
first here. The lanes of one warp are taken to run in order.
"""

import ctypes

import numpy as np

BARRIER = 1 << 6  # what passing one adds to a stamp
_PROGRAM = 1 << 32
_SEVERAL_WARPS = BARRIER - 1
_SEVERAL_PROGRAMS = 1 << 62
_CELL = 2  # bytes
_WIDEST = 32  # bytes that a thread moves at once


class Fault(Exception):
    """A kernel did what is undefined on a GPU."""


def stamps(programs, warps):
    return (programs + 1) * _PROGRAM + warps


def _gather(array, rows, width):
    return array.reshape(-1, width).take(rows, 0)


def _scatter(array, rows, values):
    """The inverse of `_gather`. Moving each row as one item is several times faster than indexing."""
    item = f"V{values.shape[1] * values.itemsize}"
    array.view(item)[rows] = np.ascontiguousarray(values).view(item)[:, 0]


class Memory:
    def __init__(self, size):
        size += -size % _WIDEST
        self.bytes = np.full(size, 0xFF, np.uint8)  # NaN in every float type
        self.writers, self.readers = np.zeros((2, size // _CELL), np.int64)

    def load(self, addresses, size, slots, stamps):
        rows, cells, me = self._locate(addresses, size, slots, stamps)
        width = me.shape[1]
        if self._unordered(_gather(self.writers, cells, width), me).any():
            raise Fault(f"race in {self.name} memory: a read after another warp's write")
        # Of the threads that read a cell at once, any one may be recorded. The others then add themselves.
        while len(cells):
            joined = self._joined(_gather(self.readers, cells, width), me)
            _scatter(self.readers, cells, joined)
            lost = np.flatnonzero(_gather(self.readers, cells, width) != joined) // width
            lost = lost[np.diff(lost, prepend=-1) > 0]
            cells, me = cells[lost], me[lost]
        return _gather(self.bytes, rows, size)

    def store(self, addresses, data, slots, stamps):
        size = data.shape[1]
        rows, cells, me = self._locate(addresses, size, slots, stamps)
        self._check_store(rows, cells, me, data, self.writers, "write")
        self._check_store(rows, cells, me, data, self.readers, "read")
        _scatter(self.bytes, rows, data)
        _scatter(self.writers, cells, me)
        self._check_store(rows, cells, me, data, self.writers, "write")  # within this instruction

    def _check_store(self, rows, cells, me, data, earlier, kind):
        unordered = self._unordered(_gather(earlier, cells, me.shape[1]), me)
        if unordered.any():
            changed = (_gather(self.bytes, rows, data.shape[1]) != data).any(1)
            if unordered[changed].any():
                raise Fault(f"race in {self.name} memory: a write after another warp's {kind}")

    def _locate(self, addresses, size, slots, stamps):
        """Each access's row of bytes, its row of cells, and its stamp for each of those cells."""
        if (addresses & (size - 1)).any():
            raise Fault(f"misaligned access of {size} bytes to {self.name} memory")
        offsets, inside = self._translate(addresses, size, slots)
        if not inside.all():
            raise Fault(f"access outside {self.name} memory")
        width = max(size // _CELL, 1)
        return offsets // size, offsets // (width * _CELL), stamps.repeat(width).reshape(-1, width)

    def _unordered(self, other, me):
        """Whether `other` is another warp of the same program, with no barrier since."""
        return ((other ^ me) - 1).view(np.uint64) < _SEVERAL_WARPS

    def _joined(self, other, me):
        """The stamp of a cell that `other` and now `me` have read."""
        return me | self._unordered(other, me) * _SEVERAL_WARPS


class SharedMemory(Memory):
    name = "shared"

    def __init__(self, programs, size):
        self.size, self.stride = size, size + -size % _WIDEST
        super().__init__(programs * self.stride)

    def _translate(self, addresses, size, slots):
        return slots * self.stride + addresses, (addresses >= 0) & (addresses <= self.size - size)


class GlobalMemory(Memory):
    """A copy of a launch's tensors. `storages` gives the length of each by its address."""

    name = "global"

    def __init__(self, storages):
        self.starts, lengths = np.array(sorted({0: 0, **storages}.items())).T
        self.ends = self.starts + lengths
        padded = (lengths // _WIDEST + 2) * _WIDEST
        self.offsets = padded.cumsum() - padded + self.starts % _WIDEST
        super().__init__(padded.sum())
        for original, copy in self._copies():
            copy[:] = original

    def write_back(self):
        for original, copy in self._copies():
            original[:] = copy

    def _copies(self):
        for start, end, offset in zip(self.starts[1:], self.ends[1:], self.offsets[1:], strict=True):
            original = (ctypes.c_uint8 * (end - start)).from_address(int(start))
            yield np.frombuffer(original, np.uint8), self.bytes[offset : offset + end - start]

    def _translate(self, addresses, size, slots):
        storage = self.starts.searchsorted(addresses, "right") - 1
        inside = (storage >= 0) & (addresses + size <= self.ends[storage])
        return addresses - self.starts[storage] + self.offsets[storage], inside

    def _unordered(self, other, me):
        return super()._unordered(other, me) | _is_another_program(other, me)

    def _joined(self, other, me):
        return np.where(_is_another_program(other, me), _SEVERAL_PROGRAMS, super()._joined(other, me))


def _is_another_program(other, me):
    return ((other ^ me) >= _PROGRAM) & (other != 0)
