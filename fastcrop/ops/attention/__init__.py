"""Attention with a prior on its keys."""

from fastcrop.ops.attention.operator import backends, biased_attention

__all__ = ["backends", "biased_attention"]
