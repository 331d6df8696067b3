"""The first projection in PyTorch, which makes a backend of a scan alone.

It is pointwise, so it is one matrix product on the unscanned map. The scan is called as

    forward(x, projection, dt_weight, dt_bias, A_logs, Ds, y), and fills y;
    backward(x, projection, dt_weight, dt_bias, A_logs, Ds, dy), and returns the six gradients.
"""

from collections.abc import Callable, Sequence
from functools import wraps

import torch
import torch.nn.functional as F
from torch import Tensor

from fastcrop.triton_kernels.ss2d.arguments import Kept, output_dtype, padded_width


def after_projecting(scan: Callable[..., None]) -> Callable[..., tuple[Tensor, Kept]]:
    @wraps(scan)
    def forward(
        x: Tensor, x_proj_weight: Tensor, parameters: Sequence[Tensor], _training: bool, merge: bool
    ) -> tuple[Tensor, Kept]:
        padding = padded_width(x_proj_weight.shape[1], x.dtype) - x_proj_weight.shape[1]
        matrix = F.pad(x_proj_weight.to(x.dtype), (0, 0, 0, padding)).flatten(0, 1)
        projection = F.linear(x, matrix).unflatten(3, (4, -1))
        y = x.new_empty(x.shape, dtype=output_dtype(x.dtype))
        scan(x, projection, *parameters, y)
        return y if merge else y[None], Kept(projection, matrix, x.new_empty(0, dtype=torch.float32))

    return forward


def through_projection(scan: Callable[..., tuple[Tensor, ...]]) -> Callable[..., list[Tensor]]:
    @wraps(scan)
    def backward(
        x: Tensor, x_proj_weight: Tensor, parameters: Sequence[Tensor], kept: Kept, dy: Tensor
    ) -> list[Tensor]:
        dx, d_projection, *d_parameters = scan(x, kept.projection, *parameters, dy)
        d_projection = d_projection.flatten(0, 2).flatten(1)
        dx.view(-1, x.shape[-1]).addmm_(d_projection, kept.matrix)
        d_matrix = (d_projection.T @ x.flatten(0, 2)).unflatten(0, (4, -1))
        return [dx, d_matrix[:, : x_proj_weight.shape[1]], *d_parameters]

    return backward
