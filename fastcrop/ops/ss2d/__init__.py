"""The fused four-direction scan."""

from fastcrop.ops.ss2d.operator import backends, ss2d, ss2d_planes

__all__ = ["backends", "ss2d", "ss2d_planes"]
