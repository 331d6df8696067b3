"""`F.linear`, by way of oneDNN on processors where PyTorch's own choice is slow."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fastcrop.ops.autocast import is_autocast_enabled

# MKL leaves AMD's AVX-512 unused. On a Zen 5, oneDNN's products are twice as fast, both ways.
_MKL_IS_NARROW = (
    torch.backends.mkl.is_available()
    and torch.backends.mkldnn.is_available()
    and torch.backends.cpu.get_cpu_capability() == "AVX512"
    and torch.cpu.get_capabilities().get("cpu_name", "").startswith("AMD")
)
_LEAST_INPUT, _LEAST_ROWS = 2**15, 48  # below these, rearranging the weight costs more than it saves


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if not (_MKL_IS_NARROW and _suits_onednn(x)):
        return F.linear(x, weight, bias)
    pixels = x.reshape(1, 1, -1, x.shape[-1]).permute(0, 3, 1, 2)
    # Dilation changes nothing in a 1x1 convolution, but keeps PyTorch from handing it back to MKL.
    y = F.conv2d(pixels, weight[:, :, None, None], bias, dilation=2)
    return y.permute(0, 2, 3, 1).reshape(*x.shape[:-1], -1)


def _suits_onednn(x: Tensor) -> bool:
    """Compilers and tracers should see a linear layer."""
    return (
        not (torch.compiler.is_compiling() or torch.jit.is_tracing())
        and type(x) is Tensor
        and x.is_cpu
        and x.dtype == torch.float32
        and x.numel() >= max(_LEAST_INPUT, _LEAST_ROWS * x.shape[-1])
        and not is_autocast_enabled("cpu")
    )
