"""Depthwise convolutions, fused with the SiLU after them."""

from fastcrop.ops.convolution.functions import causal_conv1d, causal_conv1d_backward, depthwise_conv2d
from fastcrop.ops.convolution.operator import backends

__all__ = ["backends", "causal_conv1d", "causal_conv1d_backward", "depthwise_conv2d"]
