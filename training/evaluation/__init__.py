"""Measuring a model on a split, for validation and for testing."""

from fastcrop.training.evaluation.predictions import evaluate

__all__ = ["evaluate"]
