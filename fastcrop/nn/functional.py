"""The fused operators that surround the scans."""

from fastcrop.ops.convolution import causal_conv1d, depthwise_conv2d
from fastcrop.ops.norm import add_norm, norm

__all__ = ["add_norm", "causal_conv1d", "depthwise_conv2d", "norm"]
