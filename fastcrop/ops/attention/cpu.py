"""Attention on the CPU, by the faster of two routes through PyTorch's own kernels.

PyTorch's flash kernel has neither dropout nor a gradient for the bias, and needs equal head sizes:
padding to those pays only for long sequences. Every other call takes plain matrix products, a block at
a time so that the weights stay in cache.

Both routes first do without a shift, which saves half the passes over the weights. The rare call whose
logits turn out too large or too small for that is made again with one.
"""

import itertools
import math
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from fastcrop.ops.attention.bias import to_bias_gradient, to_log_prior
from fastcrop.ops.attention.dropout import Dropout

_LOG2_E = math.log2(math.e)
_MANY_QUERIES, _MANY_KEYS = 256, 1024  # from here on, padding for the flash kernel pays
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
    shift, log_sum = stats.zero_().split(1, dim=-1)
    if _suits_flash(q, k, v, dropout):
        wide, log_sum[..., 0] = _flash_forward(*_padded(q, k, v), attn_mask=log_prior, scale=scale)
        out[...] = wide[..., : out.shape[3]]
    else:
        _attend(q, k, v, log_prior, scale, dropout, None, out, log_sum)
    if not _is_moderate(log_sum):
        q, k = q.float(), k.float()
        for rows in _blocks(q, k):
            shift[rows] = _logits(q, k, log_prior, scale, rows).amax(dim=-1, keepdim=True)
        _attend(q, k, v, log_prior, scale, dropout, shift.masked_fill_(shift.isneginf(), 0), out, log_sum)


def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    log_prior: Tensor | None,
    scale: float,
    dropout: Dropout | None,
    shift: Tensor | None,
    out: Tensor,
    log_sum: Tensor,
) -> None:
    v = v.float()
    for rows, weights in _weights(q.float(), k.float(), log_prior, scale, shift):
        total = weights.sum(dim=-1, keepdim=True)
        if shift is not None:
            total.clamp_(min=1)  # below 1 only in a row with no key
        if dropout:
            weights *= dropout.factors(rows, k.shape[2], weights.dtype)
        torch.div(weights @ v[rows[:2]], total, out=out[rows])
        torch.log(total, out=log_sum[rows])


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
    log_sum_exp = stats.sum(dim=-1)
    moderate = _is_moderate(log_sum_exp)
    if moderate and _suits_flash(q, k, v, dropout) and not needs_d_bias:
        grads = _flash_backward(
            *_padded(d_out, q, k, v, out), log_sum_exp, 0.0, False, attn_mask=log_prior, scale=scale
        )
        for target, wide in zip((dq, dk, dv), grads, strict=True):
            target[...] = wide[..., : target.shape[3]]
        return None

    d_bias = stats.new_zeros(bias.shape) if bias is not None and needs_d_bias else None
    shift, log_sum = (None, log_sum_exp[..., None]) if moderate else stats.split(1, dim=-1)
    d_out = d_out / log_sum.exp()  # cheaper than dividing the weights
    mean = (out * d_out).sum(dim=-1, keepdim=True)
    for rows, weights in _weights(q, k, log_prior, scale, shift):
        heads, d_rows = rows[:2], d_out[rows]
        d_weights, survivors = d_rows @ v[heads].mT, weights
        if dropout:
            factors = dropout.factors(rows, k.shape[2], weights.dtype)
            d_weights *= factors
            survivors = factors.mul_(weights)
        d_logits = d_weights.sub_(mean[rows]).mul_(weights)

        torch.mul(d_logits @ k[heads], scale, out=dq[rows])
        key_parts = d_logits.mT @ q[rows], survivors.mT @ d_rows
        if rows[2].start == 0:
            key_sums = key_parts
        else:
            key_sums = key_sums[0].add_(key_parts[0]), key_sums[1].add_(key_parts[1])
        if rows[2].stop == q.shape[2]:
            torch.mul(key_sums[0], scale, out=dk[heads])
            dv[heads] = key_sums[1]
        if d_bias is not None:
            part = _part(d_bias, rows)
            part += d_logits.sum_to_size(part.shape)
    return None if d_bias is None or bias is None else to_bias_gradient(d_bias, bias, is_log)


def _suits_flash(q: Tensor, k: Tensor, v: Tensor, dropout: Dropout | None) -> bool:
    pays = q.shape[3] == v.shape[3] or (q.shape[2] >= _MANY_QUERIES and k.shape[2] >= _MANY_KEYS)
    return pays and not dropout and q.stride(3) == k.stride(3) == v.stride(3) == 1


def _padded(*tensors: Tensor) -> list[Tensor]:
    size = max(tensor.shape[3] for tensor in tensors)
    return [t if t.shape[3] == size else F.pad(t, (0, size - t.shape[3])) for t in tensors]


def _is_moderate(log_sum_exp: Tensor) -> bool:
    """Whether exp(logit) fits fp32 with room to spare, and one number a row is precise enough."""
    return log_sum_exp.abs().max().item() < 50  # NaN is not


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


def _part(bias: Tensor, rows: Rows) -> Tensor:
    """What applies to `rows` of a tensor that is broadcast."""
    return bias[
        tuple(span if size > 1 else slice(None) for span, size in zip(rows, bias.shape, strict=False))
    ]


def _logits(q: Tensor, k: Tensor, log_prior: Tensor | None, scale: float, rows: Rows) -> Tensor:
    products = q[rows] @ k[rows[:2]].mT
    if log_prior is None:
        return products.mul_(scale)
    return torch.add(_part(log_prior, rows), products, alpha=scale, out=products)


def _weights(
    q: Tensor, k: Tensor, log_prior: Tensor | None, scale: float, shift: Tensor | None
) -> Iterator[tuple[Rows, Tensor]]:
    """exp(logit - shift) by blocks, through `exp2`, which is faster and does not slow down on underflow."""
    if shift is None:  # a huge log-prior must not be scaled before it is shifted
        log_prior, scale = None if log_prior is None else log_prior * _LOG2_E, scale * _LOG2_E
    for rows in _blocks(q, k):
        logits = _logits(q, k, log_prior, scale, rows)
        yield rows, (logits if shift is None else logits.sub_(shift[rows]).mul_(_LOG2_E)).exp2_()
