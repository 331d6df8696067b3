"""What the fused layers' C++ backends share. They compute in fp32 whatever the dtype."""

import torch
from torch import Tensor

from fastcrop.ops.autocast import dense

_LEAST_SHARE = 2**14  # numbers; waking a thread for fewer takes longer than the work


def count_workers(x: Tensor) -> int:
    return max(1, min(torch.get_num_threads(), x.numel() // _LEAST_SHARE))


def dense_floats(**tensors: Tensor | None) -> dict[str, Tensor]:
    return {name: dense(tensor, torch.float32) for name, tensor in tensors.items() if tensor is not None}


def empty_floats(like: Tensor) -> Tensor:
    return like.new_empty(like.shape, dtype=torch.float32)
