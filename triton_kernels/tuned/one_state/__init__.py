"""The tuned kernels for one state. docs/maintainers/one-state-kernels.md explains their design."""
