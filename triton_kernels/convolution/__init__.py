"""Depthwise convolutions with SiLU."""
