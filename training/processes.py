"""The processes that share a run under torchrun. Without it there is one."""

import torch
import torch.distributed as dist
from torch import Tensor


def count() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def rank() -> int:
    return dist.get_rank() if count() > 1 else 0


def own_share(indices: Tensor) -> Tensor:
    """Consecutive shares, as even as can be. The last processes' may be empty."""
    return indices.tensor_split(count())[rank()]


def concatenate(parts: list[dict[str, Tensor]]) -> dict[str, Tensor]:
    """Every process's parts, joined in order."""
    if count() > 1:
        gathered: list = [None] * count()
        dist.all_gather_object(gathered, parts)
        parts = [part for share in gathered for part in share]
    return {name: torch.cat([part[name] for part in parts]) for name in parts[0]}
