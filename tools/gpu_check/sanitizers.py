"""Items that run every kernel under compute-sanitizer. As a program, this is what it watches."""

import os
import shutil
import subprocess
import sys

import pytest
import torch

from fastcrop.bench.harness.swapping import environment
from fastcrop.bench.operators import OPERATORS
from tools.gpu_check.settings import DEVICE

# Ragged everywhere. The scan's lengths take each width of load, split and not.
_CALLS = {
    "ss2d": [
        ((2, 17, 19, 96, 6, 1), torch.bfloat16),
        ((1, 18, 5, 384, 12, 16), torch.float16),
        ((2, 2, 35, 37, 18, 1), torch.float32),
        ((1, 17, 2, 3, 1, 19), torch.float32),
    ],
    "selective_scan": [
        ((2, 74, 328, 1, 2), torch.bfloat16),
        ((2, 74, 196, 16, 2), torch.float16),
        ((1, 37, 257, 2, 1), torch.float32),
    ],
    "biased_attention": [
        ((2, 3, 90, 131), dtype) for dtype in (torch.bfloat16, torch.float16, torch.float32)
    ],
    "norm": [((3, 37, 96), torch.bfloat16), ((5, 37), torch.float32)],
    "depthwise_conv": [((2, 17, 19, 96), torch.bfloat16), ((1, 3, 5, 37), torch.float32)],
    "causal_conv1d": [((2, 74, 196), torch.bfloat16), ((1, 37, 257), torch.float32)],
    "assign": [((3, 90, 37), torch.float32), ((2, 7, 30), torch.float32), ((2, 900, 20), torch.float32)],
}
_PAIRS = [
    (operator, backend)
    for operator in _CALLS
    for backend in ("triton", "cuda")
    if backend in OPERATORS[operator].backends.modules
]
_OUR_KERNELS = [
    "ss2d_",
    "scan_",
    "many_states_",
    "carry_kernel",
    "attention_",
    "norm_",
    "convolve",
    "assign_",
]


@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer on PATH")
@pytest.mark.parametrize("tool", ["memcheck", "racecheck"])
@pytest.mark.parametrize(("operator", "backend"), _PAIRS)
def test_sanitizer_finds_nothing(operator: str, backend: str, tool: str) -> None:
    command = ["compute-sanitizer", "--tool", tool, "--error-exitcode", "1", "--print-limit", "5"]
    command += ["--report-api-errors", "no"]  # libraries probe the driver with calls that may fail
    command += [part for name in _OUR_KERNELS for part in ("--kernel-name", f"kns={name}")]
    command += [sys.executable, "-m", "tools.gpu_check.sanitizers", operator, backend]
    variables = os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}  # or a stray access lands in its pool
    result = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=170)
    assert result.returncode == 0, result.stdout + result.stderr


def main(operator: str, backend: str) -> None:
    for shape, dtype in _CALLS[operator]:
        for kernels in "tuned", "portable":
            with environment({"FASTCROP_KERNELS": kernels}):
                OPERATORS[operator].work(shape, dtype, DEVICE, backend)()
    torch.get_device_module(DEVICE).synchronize()


if __name__ == "__main__":
    main(*sys.argv[1:])
