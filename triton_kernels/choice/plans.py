"""Remembering what a launcher decided, so that a repeated call costs the host one lookup."""

import os
from collections.abc import Callable, Hashable
from functools import wraps
from typing import Any, TypeVar, cast

from fastcrop.triton_kernels.choice.device import current_index, is_capturing

Function = TypeVar("Function", bound=Callable[..., Any])

_MOST_PLANS = 8192
_plans: dict[Hashable, Any] = {}


def forced_kernels() -> str | None:
    """The family that FASTCROP_KERNELS asks for."""
    family = os.environ.get("FASTCROP_KERNELS") or None
    if family not in (None, "portable", "tuned"):
        raise ValueError(f"FASTCROP_KERNELS must be portable or tuned, got {family!r}")
    return family


def planned(function: Function) -> Function:
    """`functools.cache` for a result that also depends on the GPU, FASTCROP_KERNELS or the tuning."""

    @wraps(function)
    def remembered(*args: Hashable) -> Any:
        key = function, current_index(), os.environ.get("FASTCROP_KERNELS"), args
        try:
            return _plans[key]
        except KeyError:
            pass
        plan = function(*args)
        if len(_plans) >= _MOST_PLANS:
            forget_plans()
        if not is_capturing():  # or it may have had to do without the self-check
            _plans[key] = plan
        return plan

    return cast(Function, remembered)


def forget_plans() -> None:
    _plans.clear()
