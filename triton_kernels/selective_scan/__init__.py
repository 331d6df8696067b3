"""Mamba's one-dimensional scan in Triton; launch.py describes the passes."""
