"""Tuned kernels for both scans at N = 4, 8 and 16; see docs/maintainers/kernels.md."""

from fastcrop.triton_kernels.tuned.many_states.scan_plan import plan_scan
from fastcrop.triton_kernels.tuned.many_states.ss2d_plan import plan_ss2d

__all__ = ["plan_scan", "plan_ss2d"]
