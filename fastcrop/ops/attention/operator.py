"""`fastcrop.biased_attention` as a PyTorch operator.

A backend gets tensors of any strides, none of them empty, and `bias`: the prior or its logarithm in
four dimensions. Forward it fills `out` and `lse`, each row's log-sum-exp, which is 0 for a row with
no key. Backward it fills dq, dk and dv, and returns the bias's gradient in any shape that sums to it.
"""

import math
from typing import Any

import torch
from torch import Tensor

from fastcrop.ops.attention.dropout import Dropout, draw_seed
from fastcrop.ops.autocast import follow_autocast
from fastcrop.ops.backends import Backends, check_backend
from fastcrop.ops.checks import check_tensor
from fastcrop.reference.attention import as_4d

backends = Backends(
    "biased_attention",
    triton="fastcrop.triton_kernels.attention.launch",
    cuda="fastcrop.ops.attention.cuda",
    cpu="fastcrop.ops.attention.cpu",
    reference="fastcrop.ops.attention.reference",
)


def biased_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    prior: Tensor | None = None,
    *,
    log_prior: Tensor | None = None,
    dropout_p: float = 0.0,
    scale: float | None = None,
    backend: str | None = None,
) -> Tensor:
    """softmax(q kᵀ · scale + log prior) v.

    A zero in the prior excludes that key, and a query with no key left gives zeros. A negative,
    infinite or NaN prior gives NaN for every query that it applies to.

    Args:
        q: (batch, heads, queries, size). Every tensor may have any strides.
        k: (batch, heads, keys, size).
        v: (batch, heads, keys, value size).
        prior: (batch, keys), or 4-D and broadcast to (batch, heads, queries, keys). It need not sum
            to one nor have q's dtype, and autocast leaves it alone.
        log_prior: the prior's logarithm, in its place; -inf excludes a key.
        dropout_p: the chance of dropping each weight. Pass 0 when evaluating.
        scale: 1 / √size by default.
        backend: "triton", "cuda", "cpu" or "reference"; by default it follows q's device.

    Returns:
        (batch, heads, queries, value size) in q's dtype, laid out so that
        `out.transpose(1, 2).flatten(2)` merges the heads without a copy.
    """
    q, k, v = _checked_inputs(q, k, v)
    bias = _checked_bias(q, k, prior, log_prior)
    check_dropout("dropout_p", dropout_p)
    _check_scale(scale)
    check_backend(backend)
    seed = draw_seed(q.device) if dropout_p > 0 else None
    return _forward(q, k, v, bias, seed, prior is None, scale, dropout_p, backend)[0]


def _checked_inputs(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    check_tensor("q", q, ("batch", "heads", "queries", "size"))
    (batch, heads, _, size), device = q.shape, q.device
    if size == 0:
        raise ValueError("q must have a head size (its last size) of at least 1, got 0")
    check_tensor("k", k, (batch, heads, "keys", size), device=device)
    check_tensor("v", v, (batch, heads, k.shape[2], "value size"), device=device)
    q, k, v = follow_autocast(q), follow_autocast(k), follow_autocast(v)
    if not q.dtype == k.dtype == v.dtype:
        check_tensor("k", k, dtype=q.dtype)
        check_tensor("v", v, dtype=q.dtype)
    return q, k, v


def _checked_bias(q: Tensor, k: Tensor, prior: Tensor | None, log_prior: Tensor | None) -> Tensor | None:
    if prior is not None and log_prior is not None:
        raise ValueError("prior and log_prior cannot both be given")
    name, given = ("log_prior", log_prior) if prior is None else ("prior", prior)
    if given is None:
        return None
    check_tensor(name, given, device=q.device)
    bias, full = as_4d(given), (*q.shape[:3], k.shape[2])
    if bias.dim() != 4 or any(got != want and got != 1 for got, want in zip(bias.shape, full, strict=True)):
        raise ValueError(
            f"{name} must have shape (batch, keys) = {full[::3]}, or be 4-D and broadcast to "
            f"(batch, heads, queries, keys) = {full}, got {tuple(given.shape)}"
        )
    return bias


def check_dropout(name: str, probability: float) -> None:
    if not isinstance(probability, (int, float)):
        raise TypeError(f"{name} must be a number, got {type(probability).__name__}")
    if not 0 <= probability <= 1:
        raise ValueError(f"{name} must be between 0 and 1, got {probability}")


def _check_scale(scale: float | None) -> None:
    if scale is None:
        return
    if not isinstance(scale, (int, float)):
        raise TypeError(f"scale must be a number or None, got {type(scale).__name__}")
    if not -math.inf < scale < math.inf:
        raise ValueError(f"scale must be finite, got {scale}")


def _scale_or_default(q: Tensor, scale: float | None) -> float:
    return q.shape[-1] ** -0.5 if scale is None else scale


def _empty_outputs(q: Tensor, k: Tensor, v: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    rows = q.shape[:3]
    out = torch.empty_permuted((*rows, v.shape[-1]), (0, 2, 1, 3), dtype=q.dtype, device=q.device)
    return out, q.new_empty(rows, dtype=torch.promote_types(q.dtype, torch.float32))


@torch.library.custom_op("fastcrop::biased_attention", mutates_args=())
def _forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor | None,
    seed: Tensor | None,
    is_log: bool,
    scale: float | None,
    dropout_p: float,
    backend: str | None,
) -> tuple[Tensor, Tensor]:
    out, lse = _empty_outputs(q, k, v)
    if q.numel() == 0 or v.numel() == 0:
        return out.zero_(), lse.zero_()
    dropout, scale = Dropout.of(seed, dropout_p), _scale_or_default(q, scale)
    backends.run("forward", backend, q, k, v, bias, dropout, out, lse, is_log, scale)
    return out, lse


@torch.library.custom_op("fastcrop::biased_attention_backward", mutates_args=())
def _backward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor | None,
    seed: Tensor | None,
    out: Tensor,
    lse: Tensor,
    d_out: Tensor,
    needs_d_bias: bool,
    is_log: bool,
    scale: float | None,
    dropout_p: float,
    backend: str | None,
) -> list[Tensor]:
    if q.numel() == 0 or v.numel() == 0:
        return [grad.zero_() for grad in _empty_gradients(q, k, v, bias, seed, out, lse, d_out, needs_d_bias)]
    grads = [torch.empty_like(q), torch.empty_like(k), torch.empty_like(v)]
    dropout, scale = Dropout.of(seed, dropout_p), _scale_or_default(q, scale)
    as_in_forward = q, k, v, bias, dropout, out, lse.contiguous(), is_log, scale
    d_bias = backends.run("backward", backend, *as_in_forward, d_out, *grads, needs_d_bias)
    if bias is not None and needs_d_bias:
        grads.append(d_bias.sum_to_size(bias.shape).to(bias.dtype).contiguous())
    return grads


_forward.register_fake(_empty_outputs)


def _empty_gradients(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor | None,
    seed: Tensor | None,
    out: Tensor,
    lse: Tensor,
    d_out: Tensor,
    needs_d_bias: bool,
    *_: Any,
) -> list[Tensor]:
    d_bias = [bias.new_empty(bias.shape)] if bias is not None and needs_d_bias else []
    return [torch.empty_like(q), torch.empty_like(k), torch.empty_like(v), *d_bias]


_backward.register_fake(_empty_gradients)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.options = inputs[5:]
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*inputs[:5], *output)


def _differentiate(ctx: Any, d_out: Tensor | None, _: Tensor | None) -> tuple[Tensor | None, ...]:
    needed = ctx.needs_input_grad
    grads = [] if d_out is None else _backward(*ctx.saved_tensors, d_out, needed[3], *ctx.options)
    return *grads, *[None] * (len(needed) - len(grads))


_forward.register_autograd(_differentiate, setup_context=_save)
