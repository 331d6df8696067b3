"""LayerNorm and RMSNorm, fused with the sum before them or the gate after them."""

from fastcrop.ops.norm.functions import add_branch, add_norm, norm
from fastcrop.ops.norm.operator import backends

__all__ = ["add_branch", "add_norm", "backends", "norm"]
