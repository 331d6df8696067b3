"""Attention on the CPU, by the faster of two routes through PyTorch's own kernels.

PyTorch's flash kernel needs equal head sizes, and has neither dropout nor a gradient for the bias.
Every other call takes plain matrix products, a block at a time so that the weights stay in cache.
"""

import itertools
import math
from collections.abc import Iterator

import torch
from torch import Tensor

from fastcrop.ops.attention.bias import to_bias_gradient, to_log_prior
from fastcrop.ops.attention.dropout import Dropout

_MIN_QUERIES = 128  # thinner blocks spend their time reading k and v again

# The public function does not return the log-sum-exp, which backward needs.
_flash_forward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
_flash_backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward

Rows = tuple[slice, ...]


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
    log_prior = to_log_prior(bias, is_log, stats.dtype)
    if _suits_flash(q, k, v, dropout):
        results = _flash_forward(q, k, v, attn_mask=log_prior, scale=scale)
        if _is_precise(results[1]):
            out.copy_(results[0])
            stats[..., 0], stats[..., 1] = results[1], 0
            return
    for rows in _blocks(q, k):
        logits = _logits(q[rows].float(), k[rows[:2]].float(), _part(log_prior, rows), scale)
        peak = logits.amax(dim=-1, keepdim=True)
        peak.masked_fill_(peak.isneginf(), 0)
        weights = _exp_(logits.sub_(peak))
        total = weights.sum(dim=-1, keepdim=True).clamp_(min=1)  # below 1 only in a row with no key
        if dropout:
            weights *= dropout.factors(rows, k.shape[2], weights.dtype)
        torch.div(weights @ v[rows[:2]].float(), total, out=out[rows])
        stats[rows] = torch.cat([peak, total.log()], dim=-1)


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
    log_prior = to_log_prior(bias, is_log, stats.dtype)
    # Without matrix units, backward is several times slower in 16 bits than in fp32.
    q, k, v, out, d_out = (tensor.float() for tensor in (q, k, v, out, d_out))
    if _suits_flash(q, k, v, dropout) and not needs_d_bias and _is_precise(lse := stats.sum(dim=-1)):
        grads = _flash_backward(d_out, q, k, v, out, lse, 0.0, False, attn_mask=log_prior, scale=scale)
        for target, grad in zip((dq, dk, dv), grads, strict=True):
            target.copy_(grad)
        return None

    d_bias = stats.new_zeros(bias.shape) if bias is not None and needs_d_bias else None
    mean = (out * d_out).sum(dim=-1, keepdim=True)
    for rows in _blocks(q, k):
        heads = rows[:2]
        shift, log_sum = stats[rows].split(1, dim=-1)
        weights = _exp_(_logits(q[rows], k[heads], _part(log_prior, rows), scale).sub_(shift).sub_(log_sum))
        d_weights, survivors = d_out[rows] @ v[heads].mT, weights
        if dropout:
            factors = dropout.factors(rows, k.shape[2], weights.dtype)
            d_weights *= factors
            survivors = factors.mul_(weights)
        d_logits = d_weights.sub_(mean[rows]).mul_(weights)

        torch.mul(d_logits @ k[heads], scale, out=dq[rows])
        key_parts = d_logits.mT @ (q[rows] * scale), survivors.mT @ d_out[rows]
        if rows[2].start == 0:
            key_sums = key_parts
        else:
            key_sums = key_sums[0].add_(key_parts[0]), key_sums[1].add_(key_parts[1])
        if rows[2].stop == q.shape[2]:
            dk[heads], dv[heads] = key_sums
        if (part := _part(d_bias, rows)) is not None:
            part += d_logits.sum_to_size(part.shape)
    return None if d_bias is None or bias is None else to_bias_gradient(d_bias, bias, is_log)


def _suits_flash(q: Tensor, k: Tensor, v: Tensor, dropout: Dropout | None) -> bool:
    return not dropout and q.shape[3] == v.shape[3] and q.stride(3) == k.stride(3) == v.stride(3) == 1


def _is_precise(log_sum_exp: Tensor) -> bool:
    """Whether the flash kernel's one number a row can stand for `stats`, and is finite."""
    return bool(log_sum_exp.abs().max() < 64)


def _block_weights() -> int:
    """One thread is fastest on 1 MB of fp32, by over 10% against half or twice that."""
    return 2**17 * max(2, torch.get_num_threads())


def _blocks(q: Tensor, k: Tensor) -> Iterator[Rows]:
    """Slices of (batch, heads, queries), with a head's queries in consecutive blocks."""
    (batch, heads, queries, _), keys = q.shape, k.shape[2]
    block_queries = min(queries, max(_MIN_QUERIES, _block_weights() // keys))
    block_heads = max(1, _block_weights() // (block_queries * keys))
    steps = max(1, block_heads // heads), block_heads, block_queries
    return itertools.product(
        *(
            [slice(start, min(start + step, size)) for start in range(0, size, step)]
            for size, step in zip((batch, heads, queries), steps, strict=True)
        )
    )


def _part(bias: Tensor | None, rows: Rows) -> Tensor | None:
    """What applies to `rows` of a tensor that is broadcast."""
    if bias is None:
        return None
    return bias[
        tuple(span if size > 1 else slice(None) for span, size in zip(rows, bias.shape, strict=False))
    ]


def _logits(q: Tensor, k: Tensor, log_prior: Tensor | None, scale: float) -> Tensor:
    products = q @ k.mT
    return (
        products.mul_(scale)
        if log_prior is None
        else torch.add(log_prior, products, alpha=scale, out=products)
    )


def _exp_(x: Tensor) -> Tensor:
    """`exp2` is faster than `exp`, and unlike it does not slow down on -inf or on underflow."""
    return x.mul_(math.log2(math.e)).exp2_()
