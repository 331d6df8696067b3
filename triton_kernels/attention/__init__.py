"""Fused attention with a prior on its keys."""
