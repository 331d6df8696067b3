"""Argument checks. Native code trusts its inputs, so everything is refused here first."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

FLOAT_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
MAX_STATES = 256


def check_tensor(
    name: str,
    tensor: Tensor,
    shape: Sequence[int | str] | None = None,
    *,
    device: torch.device | None = None,
    dtype: torch.dtype | None = None,
) -> None:
    """Require a dense floating-point tensor. A string in `shape` names a size that is free."""
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(tensor).__name__}")
    if tensor.layout != torch.strided:
        raise TypeError(f"{name} must be a dense tensor, got {tensor.layout}")
    if tensor.dtype not in FLOAT_DTYPES:
        raise TypeError(f"{name} must be float32, bfloat16, float16 or float64, got {tensor.dtype}")
    if dtype is not None and tensor.dtype != dtype:
        raise TypeError(f"{name} must be {dtype} like the first argument, got {tensor.dtype}")
    if device is not None and tensor.device != device:
        raise ValueError(f"{name} must be on {device} like the first argument, got {tensor.device}")
    if shape is not None and not _fits(tensor.shape, shape):
        expected = ", ".join(str(size) for size in shape)
        raise ValueError(f"{name} must have shape ({expected}), got {tuple(tensor.shape)}")


def check_states(name: str, A: Tensor) -> int:
    if not 1 <= (states := A.shape[-1]) <= MAX_STATES:
        raise ValueError(f"{name} must have 1 to {MAX_STATES} states (its last size), got {states}")
    return states


def tensors_in(args: Sequence[Any]) -> Iterator[Tensor]:
    """The tensors among an operator's arguments, and in its lists."""
    for arg in args:
        if isinstance(arg, Tensor):
            yield arg
        elif isinstance(arg, list):
            yield from tensors_in(arg)


def _fits(actual: Sequence[int], expected: Sequence[int | str]) -> bool:
    if len(actual) != len(expected):
        return False
    for got, want in zip(actual, expected):  # noqa: B905, SIM110 (both slow every call)
        if not isinstance(want, str) and got != want:
            return False
    return True
