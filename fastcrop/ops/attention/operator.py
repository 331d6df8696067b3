"""`fastcrop.biased_attention` as a PyTorch operator.

A backend is called with q, which picks it, then the whole `Attention` and, backward, the `Gradients`.
"""

import math
from typing import Any

import torch
from torch import Tensor

from fastcrop.ops.attention.dropout import describe_dropout, draw_seed
from fastcrop.ops.autocast import dense, device_type, follow_autocast, is_autocast_enabled
from fastcrop.ops.backends import Backends, check_backend
from fastcrop.ops.checks import are_tensors, check_tensor, once_per_signature
from fastcrop.ops.registration import register_operator
from fastcrop.reference.attention import scale_or_default
from fastcrop.triton_kernels.attention.arguments import Attention, Gradients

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
    if prior is not None and log_prior is not None:
        raise ValueError("prior and log_prior cannot both be given")
    bias, is_log = (log_prior, True) if prior is None else (prior, False)
    if not are_tensors(q, k, v, q if bias is None else bias):
        _check_tensors(q, k, v, bias, None, is_log)  # otherwise left to the operator
    check_dropout("dropout_p", dropout_p)
    _check_scale(scale)
    check_backend(backend)
    if is_autocast_enabled(device_type(q)):
        q, k, v = follow_autocast(q), follow_autocast(k), follow_autocast(v)
    seed = draw_seed(q.device) if dropout_p > 0 else None
    return _operator(q, k, v, bias, seed, is_log, scale, dropout_p, backend)[0]


@once_per_signature
def _check_tensors(
    q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, seed: Tensor | None, is_log: bool
) -> None:
    check_tensor("q", q, ("batch", "heads", "queries", "size"))
    (batch, heads, queries, size), device = q.shape, q.device
    if size == 0:
        raise ValueError("q must have a head size (its last size) of at least 1, got 0")
    check_tensor("k", k, (batch, heads, "keys", size), device=device, dtype=q.dtype)
    check_tensor("v", v, (batch, heads, k.shape[2], "value size"), device=device, dtype=q.dtype)
    if bias is not None:
        _check_bias("log_prior" if is_log else "prior", bias, (batch, heads, queries, k.shape[2]), device)
    if seed is not None and (seed.shape, seed.dtype, seed.device) != ((), torch.int64, device):
        raise ValueError(f"seed must be one int64 with no dimensions on {device}")


def _check_bias(name: str, bias: Tensor, full: tuple[int, ...], device: torch.device) -> None:
    check_tensor(name, bias, device=device)
    sizes = {2: full[::3], 4: full}.get(bias.dim())
    if sizes is None or any(got != want and got != 1 for got, want in zip(bias.shape, sizes, strict=True)):
        raise ValueError(
            f"{name} must have shape (batch, keys) = {full[::3]}, or be 4-D and broadcast to "
            f"(batch, heads, queries, keys) = {full}, got {tuple(bias.shape)}"
        )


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


def _stats_dtype(q: Tensor) -> torch.dtype:
    return torch.float64 if q.dtype == torch.float64 else torch.float32


def _empty_outputs(*arguments: Any) -> tuple[Tensor, Tensor]:
    _check_tensors(*arguments[:6])
    q, _, v = arguments[:3]
    (batch, heads, queries, _), size = q.shape, v.shape[3]
    out = q.new_empty_strided((batch, heads, queries, size), (queries * heads * size, size, heads * size, 1))
    return out, q.new_empty((batch, heads, queries, 2), dtype=_stats_dtype(q))


def _describe(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor | None,
    seed: Tensor | None,
    out: Tensor,
    stats: Tensor,
    is_log: bool,
    scale: float | None,
    dropout_p: float,
) -> Attention:
    if bias is not None and bias.dim() == 2:
        bias = bias.view(bias.shape[0], 1, 1, bias.shape[1])
    scale, dropout = float(scale_or_default(q, scale)), describe_dropout(seed, dropout_p)
    return Attention(q, k, v, bias, is_log, scale, dropout, out, stats)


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
    out, stats = _empty_outputs(q, k, v, bias, seed, is_log)
    if q.numel() == 0 or v.numel() == 0:
        return out.zero_(), stats.zero_()
    call = _describe(q, k, v, bias, seed, out, stats, is_log, scale, dropout_p)
    backends.run("forward", backend, q, call)
    return out, stats


def _empty_gradients(*arguments: Any) -> list[Tensor]:
    q, k, v, bias, _, _, _, _, needs_d_bias = arguments[:9]
    d_bias = [bias.new_empty(bias.shape)] if bias is not None and needs_d_bias else []
    return [torch.empty_like(q), torch.empty_like(k), torch.empty_like(v), *d_bias]


def _check_backward(*arguments: Any) -> None:
    q, k, v, bias, seed, out, stats, d_out, _, is_log = arguments[:10]
    _check_tensors(q, k, v, bias, seed, is_log)
    rows, device = q.shape[:3], q.device
    check_tensor("out", out, (*rows, v.shape[-1]), device=device, dtype=q.dtype)
    check_tensor("d_out", d_out, out.shape, device=device, dtype=q.dtype)
    check_tensor("stats", stats, (*rows, 2), device=device, dtype=_stats_dtype(q))


def _backward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor | None,
    seed: Tensor | None,
    out: Tensor,
    stats: Tensor,
    d_out: Tensor,
    needs_d_bias: bool,
    is_log: bool,
    scale: float | None,
    dropout_p: float,
    backend: str | None,
) -> list[Tensor]:
    if q.numel() == 0 or v.numel() == 0:
        return [
            grad.zero_() for grad in _empty_gradients(q, k, v, bias, seed, out, stats, d_out, needs_d_bias)
        ]
    dq, dk, dv = torch.empty_like(q), torch.empty_like(k), torch.empty_like(v)
    call = _describe(q, k, v, bias, seed, out, stats.contiguous(), is_log, scale, dropout_p)
    grads = Gradients(d_out, dq, dk, dv, needs_d_bias and bias is not None)
    d_bias = backends.run("backward", backend, q, call, grads)
    if d_bias is None or bias is None or call.bias is None:
        return [dq, dk, dv]
    return [dq, dk, dv, dense(d_bias.sum_to_size(call.bias.shape), bias.dtype).view(bias.shape)]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.options = inputs[5:]
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*inputs[:5], *output)


def _differentiate(ctx: Any, d_out: Tensor | None, _: Tensor | None) -> tuple[Tensor | None, ...]:
    needed = ctx.needs_input_grad
    grads = [] if d_out is None else _backward_operator(*ctx.saved_tensors, d_out, needed[3], *ctx.options)
    return *grads, *[None] * (len(needed) - len(grads))


_operator = register_operator("biased_attention", _forward, _empty_outputs, _save, _differentiate)
_backward_operator = register_operator(
    "biased_attention_backward", _backward, _empty_gradients, check=_check_backward
)
