"""The operators: argument checks, backend choice and autograd."""
