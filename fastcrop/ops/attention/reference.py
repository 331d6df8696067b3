"""The reference attention as a backend.

Backward is written out, because autograd is off inside an operator and `torch.func` fails there
under a dispatch mode, such as the FLOP counter's.
"""

import torch
from torch import Tensor

from fastcrop.ops.attention.bias import to_bias_gradient, to_log_prior
from fastcrop.ops.attention.dropout import Dropout
from fastcrop.reference.attention import logits, softmax


def _factors(dropout: Dropout | None, scores: Tensor) -> Tensor | float:
    *rows, keys = scores.shape
    return dropout.factors([slice(0, size) for size in rows], keys, scores.dtype) if dropout else 1.0


def forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor | None,
    dropout: Dropout | None,
    out: Tensor,
    stats: Tensor,
    is_log: bool,
    scale: float,
) -> None:
    q, k, v = (tensor.to(stats.dtype) for tensor in (q, k, v))
    scores = logits(q, k, to_log_prior(bias, is_log, stats.dtype), scale)
    out.copy_((softmax(scores) * _factors(dropout, scores)) @ v)
    shift = scores.amax(dim=-1)
    log_sum = (scores - shift[..., None]).logsumexp(dim=-1)
    stats.copy_(torch.stack([shift, log_sum], dim=-1).masked_fill(shift.isneginf()[..., None], 0))


def backward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor | None,
    dropout: Dropout | None,
    out: Tensor,
    stats: Tensor,
    is_log: bool,
    scale: float,
    d_out: Tensor,
    dq: Tensor,
    dk: Tensor,
    dv: Tensor,
    needs_d_bias: bool,
) -> Tensor | None:
    q, k, v, d_out = (tensor.to(stats.dtype) for tensor in (q, k, v, d_out))
    weights = softmax(logits(q, k, to_log_prior(bias, is_log, stats.dtype), scale))
    factors = _factors(dropout, weights)
    d_weights = d_out @ v.mT * factors
    d_logits = weights * (d_weights - (weights * d_weights).sum(dim=-1, keepdim=True))
    dq.copy_(d_logits @ k * scale)
    dk.copy_(d_logits.mT @ q * scale)
    dv.copy_((weights * factors).mT @ d_out)
    return to_bias_gradient(d_logits, bias, is_log) if bias is not None and needs_d_bias else None
