"""Loading and calling the libraries built from csrc/."""

import ctypes
import math
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

_DTYPES = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 2}  # DType


def instruction_set() -> str:
    """The set that torch chose for this processor, which ATEN_CPU_CAPABILITY can lower."""
    capability = torch.backends.cpu.get_cpu_capability().lower()
    return capability if capability in ("avx2", "avx512") else "default"


def _load(name: str, compiler: str) -> ctypes.CDLL:
    path = Path(__file__).with_name(name)
    if not path.exists():
        raise OSError(
            f"{name} was not built; reinstall with {compiler} (FASTCROP_REQUIRE_NATIVE=1 shows why)"
        )
    return ctypes.CDLL(str(path))


@cache
def cpu_library() -> ctypes.CDLL:
    return _load(f"libcpu_{instruction_set()}.so", "a C++ compiler")


@cache
def cuda_library() -> ctypes.CDLL:
    if torch.version.hip:
        raise OSError("its kernels are for NVIDIA GPUs, and this torch is built for ROCm")
    return _load("libgpu_cuda.so", "nvcc on PATH or under CUDA_HOME")


def current_stream() -> tuple[int, int]:
    """The current device's index, and the handle of its current stream."""
    stream = torch.cuda.current_stream()
    return stream.device_index, stream.cuda_stream


@cache
def multiprocessors(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count


def struct(*groups: tuple[Any, str]) -> Any:
    """A C struct's type, from (type, "the names of consecutive fields") pairs."""
    fields = [(name, kind) for kind, names in groups for name in names.split()]
    return type("Struct", (ctypes.Structure,), {"_fields_": fields})


# array.h in csrc/cuda/ and csrc/cpu/: a tensor of up to four dimensions, with strides in bytes.
# The last stride also fills the places that are left.
Array = struct((ctypes.c_void_p, "data"), (ctypes.c_int, "dtype in_fours"), (ctypes.c_int64 * 4, "stride"))


@cache
def _field_types(kind: Any) -> dict[str, Any]:
    return dict(kind._fields_)


@lru_cache(maxsize=1024)
def _array_layout(
    dtype: torch.dtype, strides: tuple[int, ...], width: int, misalignment: int
) -> tuple[Any, ...]:
    in_fours = strides[-1] == 1 and math.gcd(misalignment // dtype.itemsize, width, *strides[:-1]) % 4 == 0
    in_bytes = [dtype.itemsize * stride for stride in (*strides, *strides[-1:] * 3)[:4]]
    return _DTYPES[dtype], in_fours, (ctypes.c_int64 * 4)(*in_bytes)


def _array(tensor: Tensor) -> Any:
    address = tensor.data_ptr()
    return Array(address, *_array_layout(tensor.dtype, tensor.stride(), tensor.shape[-1], address % 16))


def _packed(kind: Any, fields: dict[str, Any]) -> Any:
    """A dict fills a struct, leaving None as zeros; a tensor becomes an `Array` or a pointer."""
    packed, types = kind(), _field_types(kind)
    for name, value in fields.items():
        if value is None:
            continue
        if (field := types[name]) is Array:
            value = _array(value)
        elif field is ctypes.c_void_p and isinstance(value, Tensor):
            value = value.data_ptr()
        elif field is ctypes.c_int and value >= 2**30:  # leaves kernels room to round up, and to count bytes
            raise NotImplementedError(f"each size must be below 2^30, got {value}")
        elif type(value) is dict:
            value = _packed(field, value)
        setattr(packed, name, value)
    return packed


def readable(tensor: Tensor) -> Tensor:
    """As an `Array` of csrc/cpu/, which holds fp32 or bf16. A copy is contiguous."""
    if tensor.dtype != torch.float16:
        return tensor
    return tensor.to(torch.float32, memory_format=torch.contiguous_format)


def writable(tensor: Tensor) -> Tensor:
    """Likewise for an output. If this is another tensor, the caller copies it back."""
    return torch.empty_like(tensor, dtype=torch.float32) if tensor.dtype == torch.float16 else tensor


def call_cpu(function: str, arguments: Any, **fields: Any) -> None:
    """Call a C function that takes one struct, of type `arguments`."""
    if getattr(cpu_library(), function)(ctypes.byref(_packed(arguments, fields))):
        raise MemoryError(f"{function} could not allocate its scratch memory")


def call_cuda(function: str, arguments: Any, **fields: Any) -> None:
    """Likewise, for one that queues kernels on the current stream."""
    launch, (device, stream) = getattr(cuda_library(), function), current_stream()
    launch.restype = ctypes.c_char_p
    if error := launch(ctypes.byref(_packed(arguments, fields)), device, ctypes.c_void_p(stream)):
        raise RuntimeError(f"{function} did not launch: {error.decode()}")
