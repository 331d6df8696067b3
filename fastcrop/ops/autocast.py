"""How the operators follow autocast: inputs are cast on the way in, and nothing is cast inside."""

from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor


def is_autocast_enabled(device_type: str) -> bool:
    has_autocast = device_type in ("cuda", "cpu") or torch.amp.is_autocast_available(device_type)
    return has_autocast and torch.is_autocast_enabled(device_type)


def follow_autocast(tensor: Tensor) -> Tensor:
    """Cast `tensor` as autocast casts the input of a matrix product."""
    if tensor.dtype == torch.float64 or not is_autocast_enabled(tensor.device.type):
        return tensor
    return tensor.to(torch.get_autocast_dtype(tensor.device.type))


def without_autocast(device: torch.device) -> AbstractContextManager[object]:
    return torch.autocast(device.type, enabled=False) if is_autocast_enabled(device.type) else nullcontext()


def dense(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Contiguous and in `dtype`. Comparing first is several times cheaper than a `to` that does nothing."""
    return (tensor if tensor.dtype == dtype else tensor.to(dtype)).contiguous()
