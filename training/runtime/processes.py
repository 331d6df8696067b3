"""The processes that share a run under torchrun. Without it there is one."""

import atexit
import os
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

T = TypeVar("T")


def local_rank() -> int | None:
    """This process's place on its machine, if it was launched as one of several."""
    several = "LOCAL_RANK" in os.environ and os.environ.get("WORLD_SIZE", "1") != "1"
    return int(os.environ["LOCAL_RANK"]) if several else None


def join(device: torch.device) -> None:
    if local_rank() is None or dist.is_initialized():
        return
    if device.type == "cuda":
        torch.cuda.set_device(device)
    # With Gloo beside NCCL, the hosts can agree on something without waiting for their GPUs.
    dist.init_process_group("cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo")
    atexit.register(lambda: dist.destroy_process_group() if dist.is_initialized() else None)


def count() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def rank() -> int:
    return dist.get_rank() if count() > 1 else 0


def own_share(indices: Tensor) -> Tensor:
    """Consecutive shares, as even as can be. The last processes' may be empty."""
    return indices.tensor_split(count())[rank()]


def gather(value: T) -> list[T]:
    """Every process's value, by rank."""
    values = [value] * count()
    if count() > 1:
        dist.all_gather_object(values, value)
    return values


def concatenate(parts: list[dict[str, Tensor]]) -> dict[str, Tensor]:
    """Every process's parts, joined in order."""
    parts = [part for share in gather(parts) for part in share]
    return {name: torch.cat([part[name] for part in parts]) for name in parts[0]}


def total(tensor: Tensor) -> Tensor:
    """The sum over the processes, in place."""
    if count() > 1:
        dist.all_reduce(tensor)
    return tensor


def largest(*numbers: int) -> list[int]:
    """The largest of each over the processes."""
    tensor = torch.tensor(numbers)
    if count() > 1:
        dist.all_reduce(tensor, dist.ReduceOp.MAX)
    return tensor.tolist()


def copy_from_first(tensors: Iterable[Tensor]) -> None:
    if count() > 1:
        for tensor in tensors:
            dist.broadcast(tensor, 0)


def from_first(action: Callable[[], T]) -> T:
    """Only the first process acts; every one gets its result, or its complaint."""
    if count() == 1:
        return action()
    outcome: list[Any] = [None]
    if rank() == 0:
        try:
            outcome = [action()]
        except (ValueError, OSError) as error:
            outcome = [error]
    dist.broadcast_object_list(outcome)
    if isinstance(outcome[0], Exception):
        raise outcome[0]
    return outcome[0]
