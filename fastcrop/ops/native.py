"""Loading and calling the libraries built from csrc/."""

import ctypes
from functools import cache
from pathlib import Path

import torch
from torch import Tensor


def instruction_set() -> str:
    """The set that torch chose for this processor, which ATEN_CPU_CAPABILITY can lower."""
    capability = torch.backends.cpu.get_cpu_capability().lower()
    return capability if capability in ("avx2", "avx512") else "default"


@cache
def cpu_library() -> ctypes.CDLL:
    path = Path(__file__).with_name(f"libcpu_{instruction_set()}.so")
    if not path.exists():
        raise OSError(
            f"{path.name} was not built; reinstall with a C++ compiler (FASTCROP_REQUIRE_NATIVE=1 shows why)"
        )
    return ctypes.CDLL(str(path))


def call_cpu(function: str, arguments: type[ctypes.Structure], **fields: int | Tensor) -> None:
    """Call a C function that takes one struct of sizes and pointers."""
    values = {name: v.data_ptr() if isinstance(v, Tensor) else v for name, v in fields.items()}
    if getattr(cpu_library(), function)(ctypes.byref(arguments(**values))):
        raise MemoryError(f"{function} could not allocate its scratch memory")
