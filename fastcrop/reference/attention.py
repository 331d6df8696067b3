"""Attention with a prior on its keys, written to be read against the equation."""

import torch
from torch import Tensor


def biased_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    prior: Tensor | None = None,
    *,
    log_prior: Tensor | None = None,
    scale: float | None = None,
    dropout: Tensor | None = None,
) -> Tensor:
    """`fastcrop.biased_attention` for arguments of one dtype, in which it also computes.

    `dropout` multiplies the weights: 0 where one is dropped, and 1 / (1 - p) elsewhere.
    """
    weights = softmax(logits(q, k, log_prior if prior is None else logarithm(prior), scale))
    return (weights if dropout is None else weights * dropout) @ v


def logits(q: Tensor, k: Tensor, log_prior: Tensor | None, scale: float | None) -> Tensor:
    scores = q @ k.mT * scale_or_default(q, scale)
    return scores if log_prior is None else scores + as_4d(log_prior)


def scale_or_default(q: Tensor, scale: float | None) -> float:
    return q.shape[-1] ** -0.5 if scale is None else scale


def softmax(scores: Tensor) -> Tensor:
    """Softmax over the keys, which gives zeros rather than NaN in a row with no key."""
    no_key = scores.isneginf().all(dim=-1, keepdim=True)
    return scores.masked_fill(no_key, 0).softmax(dim=-1).masked_fill(no_key, 0)


def logarithm(prior: Tensor) -> Tensor:
    """log(prior), whose gradient at 0 is 0 rather than NaN."""
    excluded = prior == 0
    return prior.masked_fill(excluded, 1).log().masked_fill(excluded, -torch.inf)


def as_4d(prior: Tensor) -> Tensor:
    return prior[:, None, None] if prior.dim() == 2 else prior
