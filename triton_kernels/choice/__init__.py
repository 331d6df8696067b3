"""How a launcher chooses its kernels: by the GPU, the environment, the self-check and the user's tuning."""

from fastcrop.triton_kernels.choice.device import Gpu, gpu
from fastcrop.triton_kernels.choice.plans import forced_kernels, planned
from fastcrop.triton_kernels.choice.self_check import Family
from fastcrop.triton_kernels.choice.winners import tunable

__all__ = ["Family", "Gpu", "forced_kernels", "gpu", "planned", "tunable"]
