"""What a figure was measured on, and what that hardware can do."""

import os
import platform
import re
from dataclasses import dataclass
from importlib.metadata import distributions
from pathlib import Path

import torch

import fastcrop
from fastcrop.bench.harness.timing import best_seconds
from fastcrop.ops.linear import linear
from fastcrop.ops.native import instruction_set


def describe(device: torch.device) -> dict[str, str]:
    # ROCm and Windows builds of Triton go by other package names.
    triton = [
        d.version for d in distributions() if re.fullmatch(r"(pytorch-)?triton(-rocm|-windows)?", d.name)
    ]
    description = {
        "fastcrop": fastcrop.__version__,
        "Python": platform.python_version(),
        "torch": torch.__version__,
        "Triton": triton[0] if triton else "not installed",
        "CPU": f"{_processor()} ({instruction_set()}, {torch.get_num_threads()} threads)",
    }
    if device.type == "cuda":
        description["GPU"] = torch.cuda.get_device_name(device)
        description["TF32 products"] = "on" if torch.backends.cuda.matmul.allow_tf32 else "off"
    if forced := os.environ.get("FASTCROP_BACKEND"):
        description["FASTCROP_BACKEND"] = forced
    return description


def summary(description: dict[str, str]) -> str:
    return ", ".join(f"{name} {value}" for name, value in description.items())


def _processor() -> str:
    listing = Path("/proc/cpuinfo")
    name = re.search(r"model name\s*: (.*)", listing.read_text()) if listing.exists() else None
    return name[1] if name else platform.machine()


@dataclass(frozen=True)
class Limits:
    bytes_per_second: float
    flops_per_second: float

    def floor(self, moved_bytes: int, flops: int) -> float:
        """No implementation can be faster than moving its bytes, or than doing its arithmetic."""
        return max(moved_bytes / self.bytes_per_second, flops / self.flops_per_second)


def measure_limits(device: torch.device, dtype: torch.dtype) -> Limits:
    """The rates of a copy too large for the cache, and of a large matrix product."""
    on_gpu = device.type == "cuda"
    source = torch.zeros(2**28, dtype=torch.uint8, device=device)
    target = source.clone()
    side = 8192 if on_gpu else 1536
    matrix = torch.randn(side, side, dtype=dtype if on_gpu else torch.float32, device=device)
    product = matrix @ matrix
    products = (lambda: torch.mm(matrix, matrix, out=product), lambda: linear(matrix, matrix))
    return Limits(
        2 * source.numel() / best_seconds(lambda: target.copy_(source), device, 8),
        2 * side**3 / min(best_seconds(work, device, 30) for work in products),
    )
