"""Check, time and tune the kernels on a GPU within a time budget. See docs/maintainers/gpu.md."""
