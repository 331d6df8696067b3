"""Layers built on the fused operators."""

from fastcrop.nn import functional
from fastcrop.nn.attention import BiasedCrossAttention
from fastcrop.nn.mamba import Mamba
from fastcrop.nn.ss2d import SS2D

__all__ = ["SS2D", "BiasedCrossAttention", "Mamba", "functional"]
