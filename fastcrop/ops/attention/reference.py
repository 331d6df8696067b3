"""The reference attention as a backend.

Backward is written out, because autograd is off inside an operator and `torch.func` fails there
under a dispatch mode, such as the FLOP counter's.
"""

import torch
from torch import Tensor

from fastcrop.ops.attention.bias import log_prior, to_bias_gradient
from fastcrop.ops.attention.dropout import dropout_factors
from fastcrop.reference.attention import logits, softmax
from fastcrop.triton_kernels.attention.arguments import Attention, Gradients


def forward(_: Tensor, call: Attention) -> None:
    q, k, v = (tensor.to(call.stats.dtype) for tensor in (call.q, call.k, call.v))
    scores = logits(q, k, log_prior(call), call.scale)
    call.out.copy_((softmax(scores) * dropout_factors(call.dropout, scores)) @ v)
    shift = scores.amax(dim=-1)
    log_sum = (scores - shift[..., None]).logsumexp(dim=-1)
    call.stats.copy_(torch.stack([shift, log_sum], dim=-1).masked_fill(shift.isneginf()[..., None], 0))


def backward(_: Tensor, call: Attention, grads: Gradients) -> Tensor | None:
    q, k, v, d_out = (tensor.to(call.stats.dtype) for tensor in (call.q, call.k, call.v, grads.d_out))
    weights = softmax(logits(q, k, log_prior(call), call.scale))
    factors = dropout_factors(call.dropout, weights)
    d_weights = d_out @ v.mT * factors
    d_logits = weights * (d_weights - (weights * d_weights).sum(dim=-1, keepdim=True))
    grads.dq.copy_(d_logits @ k * call.scale)
    grads.dk.copy_(d_logits.mT @ q * call.scale)
    grads.dv.copy_((weights * factors).mT @ d_out)
    return to_bias_gradient(d_logits, call) if grads.needs_d_bias else None
