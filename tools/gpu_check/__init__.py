"""Check, tune and time the kernels on a GPU within a time budget. docs/gpu.md is the manual."""
