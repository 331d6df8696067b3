"""Where training runs, and in which precision."""

import torch


def choose_device(name: str | None = None) -> torch.device:
    """The device of that name, or by default the GPU if there is one."""
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if name is None or name == "cuda":
        name = "cuda:0" if gpus or name else "cpu"
    present = ["cpu", *(f"cuda:{index}" for index in range(gpus))]
    if name not in present:
        raise ValueError(f"device {name!r} is not available; there is {', '.join(present)}")
    return torch.device(name)


def compute_dtype(device: torch.device) -> torch.dtype:
    """bfloat16 on a GPU that has it in hardware; it needs no loss scaling."""
    native = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.bfloat16 if native else torch.float32


def mixed_precision(device: torch.device, *, enabled: bool = True) -> torch.autocast:
    enabled = enabled and compute_dtype(device) == torch.bfloat16
    return torch.autocast(device.type, torch.bfloat16, enabled=enabled)
