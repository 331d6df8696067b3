"""Fused kernels for vision-Mamba models."""

from fastcrop.ops.ss2d import ss2d

__version__ = "0.1.0"
__all__ = ["ss2d"]
