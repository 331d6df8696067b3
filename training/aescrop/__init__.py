"""AesCrop (arXiv 2510.22528): one photograph in, a set of scored crops out."""
