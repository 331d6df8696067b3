"""The reference attention as a backend."""

import torch
from torch import Tensor

from fastcrop.ops.attention.dropout import samples, threshold_and_gain
from fastcrop.reference.attention import biased_attention, logarithm, logits


def _dropout(seed: Tensor | None, lse: Tensor, keys: int, dropout_p: float) -> Tensor | None:
    if seed is None:
        return None
    threshold, gain = threshold_and_gain(dropout_p)
    batches, heads, queries = map(range, lse.shape)
    return (samples(seed, batches, heads, queries, keys) >= threshold).to(lse.dtype) * gain


def _widened(lse: Tensor, *tensors: Tensor | None) -> list[Tensor]:
    return [tensor.to(lse.dtype) for tensor in tensors if tensor is not None]


def _log_prior(bias: list[Tensor], is_log: bool) -> Tensor | None:
    if not bias:
        return None
    return bias[0] if is_log else logarithm(bias[0])


def forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor | None,
    seed: Tensor | None,
    out: Tensor,
    lse: Tensor,
    is_log: bool,
    scale: float,
    dropout_p: float,
) -> None:
    q, k, v, *given = _widened(lse, q, k, v, bias)
    log_prior, dropout = _log_prior(given, is_log), _dropout(seed, lse, k.shape[2], dropout_p)
    out.copy_(biased_attention(q, k, v, log_prior=log_prior, scale=scale, dropout=dropout))
    lse.copy_(logits(q, k, log_prior, scale).logsumexp(dim=-1))
    lse.masked_fill_(lse.isneginf(), 0)


def backward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor | None,
    seed: Tensor | None,
    out: Tensor,
    lse: Tensor,
    d_out: Tensor,
    dq: Tensor,
    dk: Tensor,
    dv: Tensor,
    needs_d_bias: bool,
    is_log: bool,
    scale: float,
    dropout_p: float,
) -> Tensor | None:
    dropout = _dropout(seed, lse, k.shape[2], dropout_p)

    def attend(q: Tensor, k: Tensor, v: Tensor, *given: Tensor) -> Tensor:
        log_prior = _log_prior(list(given), is_log)
        return biased_attention(q, k, v, log_prior=log_prior, scale=scale, dropout=dropout)

    grads = torch.func.vjp(attend, *_widened(lse, q, k, v, bias))[1](d_out.to(lse.dtype))
    for target, grad in zip((dq, dk, dv), grads, strict=False):
        target.copy_(grad)
    return grads[3] if needs_d_bias else None
