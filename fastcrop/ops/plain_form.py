"""When a fused layer's function is better left to PyTorch's own operators.

Unlike the scans, these functions have a short form in plain PyTorch, which exporters know, compilers can
fuse with its neighbours, and every device runs at a fair speed.
"""

from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from fastcrop.ops.autocast import cast, device_type, is_autocast_enabled
from fastcrop.ops.backends import requested_backend

_HAS_TRITON = find_spec("triton") is not None


def has_kernel(x: Tensor) -> bool:
    return x.dtype != torch.float64 and (x.is_cpu or (x.is_cuda and _HAS_TRITON) or x.is_meta)


def takes_plain_form(x: Tensor, backend: str | None, least_on_cpu: int = 0) -> bool:
    """Unless it is asked for, a CPU kernel is not worth its call for fewer than `least_on_cpu` numbers."""
    if torch.compiler.is_compiling() or torch.jit.is_tracing():
        return True
    if backend := requested_backend(backend):
        return backend in ("cuda", "reference")
    return not has_kernel(x) or (x.is_cpu and x.numel() < least_on_cpu)


def autocast_dtype(x: Tensor) -> torch.dtype:
    """The dtype in which a matrix product would read x."""
    kind = device_type(x)
    follows = is_autocast_enabled(kind) and x.dtype != torch.float64
    return torch.get_autocast_dtype(kind) if follows else x.dtype


def widened(x: Tensor, *others: Tensor | None) -> list[Any]:
    """In x's dtype, but at least float32."""
    dtype = torch.promote_types(x.dtype, torch.float32)
    return [None if tensor is None else cast(tensor, dtype) for tensor in (x, *others)]
