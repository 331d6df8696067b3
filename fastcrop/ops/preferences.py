"""Where the CUDA C++ backend goes ahead of Triton."""

from functools import cache

import torch

from fastcrop import kernel_cache

# Before sm_80 Triton has no tensor cores, and these take more instructions there than in CUDA C++.
_CUDA_ON_OLD_GPUS = {"ss2d"}


@cache
def prefers_cuda(operator: str, index: int | None, dtype: torch.dtype) -> bool:
    """As `fastcrop tune` found on the GPU `index` or, until it has run, as instruction counts suggest."""
    if not torch.cuda.is_available() or torch.version.hip:
        return False
    tuned = kernel_cache.read("backends", _key(operator, index, dtype))
    if isinstance(tuned, bool):
        return tuned
    return operator in _CUDA_ON_OLD_GPUS and torch.cuda.get_device_capability(index) < (8, 0)


def keep_preference(operator: str, dtype: torch.dtype, cuda_is_faster: bool) -> None:
    kernel_cache.write("backends", _key(operator, None, dtype), cuda_is_faster)
    prefers_cuda.cache_clear()


def _key(operator: str, index: int | None, dtype: torch.dtype) -> str:
    return f"{operator}, {dtype}, {torch.cuda.get_device_name(index)}"
