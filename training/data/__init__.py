"""Every dataset's reader, the cache of decoded photographs, and labels as tensors."""
