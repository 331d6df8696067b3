"""Where training runs, and in which precision."""

import torch

from fastcrop.training.runtime import processes


def choose_device(name: str | None = None) -> torch.device:
    """The device of that name, or by default the GPU if there is one: under torchrun, the process's own."""
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if name is None or name == "cuda":
        name = f"cuda:{processes.local_rank() or 0}" if gpus or name else "cpu"
    present = ["cpu", *(f"cuda:{index}" for index in range(gpus))]
    if name not in present:
        raise ValueError(f"device {name!r} is not available; there is {', '.join(present)}")
    return torch.device(name)


def current(device: torch.device) -> torch.cuda.device:
    """Makes a GPU the current one for a while; nothing for the CPU."""
    return torch.cuda.device(device if device.type == "cuda" else -1)


def seed_generator(device: torch.device, seed: int) -> None:
    """Only this device's: `torch.manual_seed` visits every kind of device, which is slow for each step."""
    with current(device):
        (torch.cuda if device.type == "cuda" else torch.default_generator).manual_seed(seed)


def compute_dtype(device: torch.device) -> torch.dtype:
    """bfloat16 on a GPU that has it in hardware; it needs no loss scaling."""
    native = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.bfloat16 if native else torch.float32


def mixed_precision(device: torch.device, *, enabled: bool = True) -> torch.autocast:
    enabled = enabled and compute_dtype(device) == torch.bfloat16
    return torch.autocast(device.type, torch.bfloat16, enabled=enabled)
