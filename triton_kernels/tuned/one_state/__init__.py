"""Tuned kernels for both scans at N = 1; see docs/maintainers/kernels.md."""

from fastcrop.triton_kernels.tuned.one_state.scan_plan import plan_scan
from fastcrop.triton_kernels.tuned.one_state.ss2d_plan import plan_ss2d

__all__ = ["plan_scan", "plan_ss2d"]
