"""Mamba's one-dimensional scan."""

from fastcrop.ops.selective_scan.operator import backends, selective_scan

__all__ = ["backends", "selective_scan"]
