"""Keeping freed memory for the next step, as PyTorch does on a GPU but not on a CPU."""

import ctypes
import platform

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_KEPT_BYTES, _LARGEST_BLOCK_BYTES = 2**30, 2**25  # glibc allows no larger block


def keep_freed_memory() -> None:
    """glibc returns a step's activations to the system, and the next step faults every page in again.

    This lasts as long as the process, so it is for a program to ask for, not a library.
    """
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, _LARGEST_BLOCK_BYTES)
        libc.mallopt(_M_TRIM_THRESHOLD, _KEPT_BYTES)
