"""Kernels in Gluon, for NVIDIA sm_80 and later."""
