"""Other projects' interfaces, served by our kernels."""
