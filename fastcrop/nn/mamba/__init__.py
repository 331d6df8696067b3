"""Mamba's block, with mamba_ssm's interface."""

from fastcrop.nn.mamba.decoding import InferenceParams
from fastcrop.nn.mamba.inner import mamba_inner_fn
from fastcrop.nn.mamba.layer import Mamba

__all__ = ["InferenceParams", "Mamba", "mamba_inner_fn"]
