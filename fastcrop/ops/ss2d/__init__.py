"""The fused four-direction scan."""

from fastcrop.ops.ss2d.operator import backends, ss2d

__all__ = ["backends", "ss2d"]
