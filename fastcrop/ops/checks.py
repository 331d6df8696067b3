"""Argument checks. Native code trusts its inputs, so everything is refused here first."""

from collections.abc import Callable, Iterator, Sequence
from functools import wraps
from typing import Any

import torch
from torch import Tensor

FLOAT_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
MAX_STATES = 256
_MOST_SIGNATURES = 4096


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


def once_per_signature(check: Callable[..., None]) -> Callable[..., None]:
    """Skip `check` for arguments like some that passed. It must read no tensor's strides or values."""
    passed: set[tuple[Any, ...]] = set()

    @wraps(check)
    def remembering(*args: Any) -> None:
        if torch.compiler.is_dynamo_compiling():
            return check(*args)
        key = tuple([(a.shape, a.dtype, a.device, a.layout) if isinstance(a, Tensor) else a for a in args])
        try:
            if key in passed:
                return None
        except TypeError:  # a symbolic size, or an argument that is neither a tensor nor hashable
            return check(*args)
        check(*args)
        if len(passed) == _MOST_SIGNATURES:
            passed.clear()
        return passed.add(key)

    return remembering


def check_states(name: str, A: Tensor) -> int:
    if not 1 <= (states := A.shape[-1]) <= MAX_STATES:
        raise ValueError(f"{name} must have 1 to {MAX_STATES} states (its last size), got {states}")
    return states


def are_tensors(*values: object) -> bool:
    for value in values:  # noqa: SIM110 (`all` is three times slower)
        if not isinstance(value, Tensor):
            return False
    return True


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
