"""The two scans' Triton backends, which give each call to the tuned kernels or the portable ones."""
