"""Exact one-to-one matching of queries to targets."""

from fastcrop.ops.assignment.operator import UNMATCHED, assign

__all__ = ["UNMATCHED", "assign"]
