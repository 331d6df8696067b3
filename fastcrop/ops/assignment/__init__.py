"""Exact one-to-one matching of queries to targets."""

from fastcrop.ops.assignment.operator import UNMATCHED, assign, backends, is_capturable

__all__ = ["UNMATCHED", "assign", "backends", "is_capturable"]
