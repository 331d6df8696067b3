"""The reference scan as a backend."""

import torch
from torch import Tensor

from fastcrop.reference.ss2d import scan_and_merge


def _scan(
    x: Tensor, projection: Tensor, dt_weight: Tensor, dt_bias: Tensor, A_logs: Tensor, Ds: Tensor
) -> Tensor:
    unpadded = projection[..., : dt_weight.shape[-1] + 2 * A_logs.shape[-1]]
    return scan_and_merge(x.to(Ds.dtype), unpadded.to(Ds.dtype), dt_weight, dt_bias, A_logs, Ds)


def forward(*tensors: Tensor) -> None:
    *inputs, y = tensors
    y.copy_(_scan(*inputs))


def backward(*tensors: Tensor) -> list[Tensor]:
    *inputs, dy = tensors
    y, pull_back = torch.func.vjp(_scan, *inputs)[:2]
    return [grad.contiguous() for grad in pull_back(dy.to(y.dtype))]
