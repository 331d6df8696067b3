"""PyTorch's own GELU as a backend."""

import torch
import torch.nn.functional as F
from torch import Tensor


def forward(x: Tensor, bias: Tensor) -> Tensor:
    return F.gelu(x + bias.float()).contiguous()


def backward(x: Tensor, dy: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
    dx = torch.ops.aten.gelu_backward(dy, x + bias.float()).contiguous()
    return dx, dx.sum_to_size(bias.shape).clone()
