"""A bias and GELU in one pass, for a CPU. A GPU's matrix product adds its bias at no cost."""

from fastcrop.ops.gelu.operator import backends, bias_gelu, has_gelu_kernel

__all__ = ["backends", "bias_gelu", "has_gelu_kernel"]
