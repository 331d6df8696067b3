"""Between the bias that a backend is given and the log-prior that it adds, in PyTorch."""

import torch
from torch import Tensor


def to_log_prior(bias: Tensor | None, is_log: bool, dtype: torch.dtype) -> Tensor | None:
    if bias is None:
        return None
    return bias.to(dtype) if is_log else bias.to(dtype).log()


def to_bias_gradient(d_log_prior: Tensor, bias: Tensor, is_log: bool) -> Tensor:
    """An excluded key's gradient stays 0."""
    return d_log_prior if is_log else d_log_prior / bias.masked_fill(bias == 0, 1)
