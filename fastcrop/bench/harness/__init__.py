"""Timing a row of a benchmark, and reporting it."""
