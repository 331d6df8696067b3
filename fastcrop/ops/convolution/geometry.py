"""Every depthwise convolution as one on a map, which is how the kernels see them."""

from typing import NamedTuple

import torch
from torch import Tensor

from fastcrop.ops.rows import evenly_spaced_rows


class Geometry(NamedTuple):
    """A sequence is one column of a map if its channels are innermost, and otherwise one row."""

    batch: int
    height: int
    width: int
    channels: int
    filter_height: int
    filter_width: int
    channels_last: bool
    pitch: int = 0  # between the input's pixels, if channels are last
    batch_stride: int = 0  # the input's, if they are not
    channel_stride: int = 0


def describe(x: Tensor, weight: Tensor) -> tuple[Tensor, Geometry]:
    """x, copied if no geometry fits its strides, and its geometry."""
    if x.dim() == 4:
        x, pitch = evenly_spaced_rows(x)
        return x, Geometry(*x.shape, 3, 3, True, pitch)  # type: ignore[call-arg]
    (batch, channels, length), taps = x.shape, weight.shape[1]
    if not _is_transposed(x):
        return x, Geometry(batch, 1, length, channels, 1, taps, False, 0, x.stride(0), x.stride(1))
    x, pitch = evenly_spaced_rows(x.mT)
    return x, Geometry(batch, length, 1, channels, taps, 1, True, pitch)


def empty_result(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Dense, with x's shape and innermost dimension."""
    if _is_transposed(x):
        _, channels, length = x.shape
        return x.new_empty_strided(x.shape, (channels * length, 1, channels), dtype=dtype)
    return x.new_empty(x.shape, dtype=dtype)


def laid_out_like(result: Tensor, tensor: Tensor) -> Tensor:
    return tensor if tensor.stride() == result.stride() else torch.empty_like(result).copy_(tensor)


def _is_transposed(x: Tensor) -> bool:
    return x.dim() == 3 and x.stride(2) != 1
