"""Fused kernels for vision-Mamba models."""

from fastcrop import dropin, flops, hooks, nn
from fastcrop.dropin import patch
from fastcrop.ops import registration
from fastcrop.ops.attention import biased_attention
from fastcrop.ops.selective_scan import selective_scan
from fastcrop.ops.ss2d import ss2d

__version__ = "0.3.0"
__all__ = ["biased_attention", "dropin", "flops", "nn", "patch", "selective_scan", "ss2d"]

registration.dispatch_listeners.append(hooks.introduce_operators)
