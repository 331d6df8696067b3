"""SAMP-Net, which scores the composition of a photograph."""
