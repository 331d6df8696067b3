"""The reference attention as a backend."""

import torch
from torch import Tensor

from fastcrop.ops.attention.dropout import Dropout
from fastcrop.reference.attention import biased_attention, logarithm, logits


def _factors(dropout: Dropout | None, lse: Tensor, k: Tensor) -> Tensor | None:
    return dropout.factors([slice(0, size) for size in lse.shape], k.shape[2], lse.dtype) if dropout else None


def _inputs(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, dtype: torch.dtype) -> list[Tensor]:
    """The inputs widened to `dtype`, with a log-prior of 0 in place of none."""
    return [tensor.to(dtype) for tensor in (q, k, v, q.new_zeros(1, 1) if bias is None else bias)]


def forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor | None,
    dropout: Dropout | None,
    out: Tensor,
    lse: Tensor,
    is_log: bool,
    scale: float,
) -> None:
    q, k, v, bias = _inputs(q, k, v, bias, lse.dtype)
    log_prior = bias if is_log else logarithm(bias)
    out.copy_(biased_attention(q, k, v, log_prior=log_prior, scale=scale, dropout=_factors(dropout, lse, k)))
    lse.copy_(logits(q, k, log_prior, scale).logsumexp(dim=-1))
    lse.masked_fill_(lse.isneginf(), 0)


def backward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor | None,
    dropout: Dropout | None,
    out: Tensor,
    lse: Tensor,
    is_log: bool,
    scale: float,
    d_out: Tensor,
    dq: Tensor,
    dk: Tensor,
    dv: Tensor,
    needs_d_bias: bool,
) -> Tensor | None:
    factors = _factors(dropout, lse, k)

    def attend(q: Tensor, k: Tensor, v: Tensor, bias: Tensor) -> Tensor:
        log_prior = bias if is_log else logarithm(bias)
        return biased_attention(q, k, v, log_prior=log_prior, scale=scale, dropout=factors)

    pull_back = torch.func.vjp(attend, *_inputs(q, k, v, bias, lse.dtype))[1]
    *grads, d_bias = pull_back(d_out.to(lse.dtype))
    for target, grad in zip((dq, dk, dv), grads, strict=True):
        target.copy_(grad)
    return d_bias if needs_d_bias else None
