"""The operators in plain PyTorch: the definitions that every kernel is tested against."""
