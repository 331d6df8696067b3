"""How the operators follow autocast: inputs are cast on the way in, and nothing is cast inside."""

from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor


def device_type(tensor: Tensor) -> str:
    """`tensor.device.type`, at a third of its cost."""
    return "cuda" if tensor.is_cuda else "cpu" if tensor.is_cpu else tensor.device.type


def is_autocast_enabled(kind: str) -> bool:
    has_autocast = kind in ("cuda", "cpu") or torch.amp.is_autocast_available(kind)
    return has_autocast and torch.is_autocast_enabled(kind)


def follow_autocast(tensor: Tensor) -> Tensor:
    """Cast `tensor` as autocast casts the input of a matrix product."""
    kind = device_type(tensor)
    if not is_autocast_enabled(kind) or tensor.dtype == torch.float64:
        return tensor
    return cast(tensor, torch.get_autocast_dtype(kind))


def without_autocast(device: torch.device) -> AbstractContextManager[object]:
    return torch.autocast(device.type, enabled=False) if is_autocast_enabled(device.type) else nullcontext()


def cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Comparing first is several times cheaper than a `to` that does nothing."""
    return tensor if tensor.dtype == dtype else tensor.to(dtype)


def dense(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return cast(tensor, dtype).contiguous()
