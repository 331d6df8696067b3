"""The GPU that Triton would launch on now."""

from functools import cache
from typing import NamedTuple

import torch
import triton
from triton.runtime import driver

from fastcrop.triton_kernels.common import INTERPRETED

_INTERPRETED = bool(INTERPRETED)


class Gpu(NamedTuple):
    name: str
    capability: int  # NVIDIA's, such as 90; otherwise 0
    shared_bytes: int  # that one program may use
    multiprocessors: int


def current_index() -> int | None:
    return None if _INTERPRETED else driver.active.get_current_device()


def gpu() -> Gpu:
    return _describe(current_index())


@cache
def _describe(index: int | None) -> Gpu:
    if index is None:
        return Gpu("Triton's interpreter", 0, 227 * 1024, 132)  # an H100's sizes
    target, properties = driver.active.get_current_target(), driver.active.utils.get_device_properties(index)
    return Gpu(
        torch.cuda.get_device_name() if torch.cuda.is_available() else f"{target.backend} {target.arch}",
        target.arch if target.backend == "cuda" else 0,
        properties["max_shared_mem"],
        properties["multiprocessor_count"],
    )


def build() -> str:
    """What a kernel's machine code depends on, besides its source and its arguments."""
    return f"{gpu().name}, Triton {triton.__version__}"


def is_capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
