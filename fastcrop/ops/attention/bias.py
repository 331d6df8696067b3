"""Between the bias that a backend is given and the log-prior that it adds, in PyTorch."""

from torch import Tensor

from fastcrop.ops.autocast import cast
from fastcrop.triton_kernels.attention.arguments import Attention


def log_prior(call: Attention) -> Tensor | None:
    if call.bias is None:
        return None
    bias = cast(call.bias, call.stats.dtype)
    return bias if call.is_log else bias.log()


def to_bias_gradient(d_logits: Tensor, call: Attention) -> Tensor:
    """An excluded key's gradient stays 0."""
    assert call.bias is not None
    d_log_prior = d_logits.sum_to_size(call.bias.shape)
    return d_log_prior if call.is_log else d_log_prior / call.bias.masked_fill(call.bias == 0, 1)
