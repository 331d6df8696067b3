"""Compile the Triton kernels for a GPU that is not here, and read their cost from the binaries."""

import re
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

import triton
from triton.backends.compiler import GPUTarget

from fastcrop.ops import backends

_KIB = {"sm_70": 96, "sm_75": 64, "sm_80": 163, "sm_86": 99, "sm_89": 99, "sm_90": 227, "sm_120": 99}
SHARED_BYTES = {target: 1024 * size for target, size in (_KIB | {"gfx942": 64}).items()}  # of one program
_NVIDIA_TOOLS = Path(triton.__file__).parent / "backends" / "nvidia" / "bin"


@contextmanager
def compiling_for(target: str) -> Iterator[list[Any]]:
    """Inside, the Triton backend takes CPU tensors, and a launch only compiles its kernel into the list.

    The real launchers do the launching, so the kernels are specialised as they would be on a GPU. Needs a
    process without TRITON_INTERPRET.
    """
    driver, kernels, run = mock.Mock(), [], triton.JITFunction.run
    is_nvidia = target.startswith("sm_")
    driver.get_current_target.return_value = (
        GPUTarget("cuda", int(target[3:]), 32) if is_nvidia else GPUTarget("hip", target, 64)
    )
    driver.get_current_device.return_value = list(SHARED_BYTES).index(target)  # Triton caches by device
    properties = {"max_shared_mem": SHARED_BYTES[target], "multiprocessor_count": 132}
    driver.utils.get_device_properties.return_value = properties

    def compile_only(function: Any, *args: Any, **options: Any) -> None:
        kernels.append(run(function, *args, **{**options, "warmup": True}))

    with (
        mock.patch.object(triton.runtime.driver, "_active", driver),
        mock.patch.object(triton.JITFunction, "run", compile_only),
        mock.patch.object(backends, "_unsuited", return_value=None),
    ):
        yield kernels


def cuobjdump(flag: str, file: str) -> str:
    command = [str(_NVIDIA_TOOLS / "cuobjdump"), flag, file]
    return subprocess.check_output(
        command, text=True, stderr=subprocess.DEVNULL, env={"PATH": str(_NVIDIA_TOOLS)}
    )


def _disassemble(kernel: Any, flag: str) -> str:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        return cuobjdump(flag, file.name)


def resources(kernel: Any) -> dict[str, int]:
    """An NVIDIA kernel's registers a thread, and its bytes of stack, which are spills."""
    ((registers, stack),) = re.findall(r"REG:(\d+) STACK:(\d+)", _disassemble(kernel, "-res-usage"))
    return {"registers": int(registers), "spilled": int(stack)}


def inner_loops(kernel: Any) -> list[int]:
    """The instructions in each of an NVIDIA kernel's innermost loops."""
    lines = re.findall(r"/\*(\w{4,})\*/\s+(?:@\S+\s+)?(\w+)(.*?);", _disassemble(kernel, "-sass"))
    code = {int(address, 16): (opcode, operands) for address, opcode, operands in lines}
    jumps = [(int(rest.rsplit("0x")[-1], 16), at) for at, (opcode, rest) in code.items() if opcode == "BRA"]
    loops = [(start, end) for start, end in jumps if start < end]
    return [
        sum(start <= at <= end for at in code)
        for start, end in loops
        if not any(start <= inner_start and inner_end < end for inner_start, inner_end in loops)
    ]
