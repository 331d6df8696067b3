"""Biased attention, at AesCrop's shape and at a long one."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from fastcrop import flops
from fastcrop.bench.case import Case, Contender, Settings, differentiated
from fastcrop.bench.inputs import attention_inputs
from fastcrop.ops.attention import backends, biased_attention

TITLE = "Biased attention"

_SHAPES = [(16, 8, 90, 256), (1, 8, 90, 256), (2, 8, 900, 4096)]  # batch, heads, queries, keys
_SIZE, _VALUE_SIZE = 64, 32


def _sdpa(q: Tensor, k: Tensor, v: Tensor, prior: Tensor, backend: SDPBackend, pad_v: bool = False) -> Tensor:
    bias = prior.log().to(q.dtype)[:, None, None]
    with sdpa_kernel(backend):
        if pad_v:  # the CPU's flash kernel wants equal head sizes
            return F.scaled_dot_product_attention(q, k, F.pad(v, (0, _SIZE - _VALUE_SIZE)), bias)[
                ..., :_VALUE_SIZE
            ]
        return F.scaled_dot_product_attention(q, k, v, bias)


def _flex(q: Tensor, k: Tensor, v: Tensor, prior: Tensor) -> Tensor:
    from torch.nn.attention.flex_attention import flex_attention

    bias = prior.log()
    output = flex_attention(q, k, v, lambda score, image, head, query, key: score + bias[image, key])
    assert isinstance(output, Tensor)
    return output


def _peers(settings: Settings) -> dict[str, Callable[..., Tensor]]:
    peers: dict[str, Callable[..., Tensor]] = {"SDPA math": partial(_sdpa, backend=SDPBackend.MATH)}
    if not settings.on_gpu:
        return {**peers, "SDPA flash": partial(_sdpa, backend=SDPBackend.FLASH_ATTENTION, pad_v=True)}
    peers["SDPA efficient"] = partial(_sdpa, backend=SDPBackend.EFFICIENT_ATTENTION)
    peers["SDPA cuDNN"] = partial(_sdpa, backend=SDPBackend.CUDNN_ATTENTION)
    if not settings.quick:
        peers["FlexAttention"] = torch.compile(_flex, dynamic=False)
    return peers


def cases(settings: Settings) -> Iterator[Case]:
    for batch, heads, queries, keys in _SHAPES[:1] if settings.quick else _SHAPES:
        for backward in (False, True):
            inputs = attention_inputs(
                batch, heads, queries, keys, _SIZE, _VALUE_SIZE, dtype=settings.dtype, device=settings.device
            )
            wanted = [inputs[name].requires_grad_() for name in "qkv"] if backward else []
            contenders = {
                name: Contender(differentiated(function, inputs, wanted, settings))
                for name, function in {"ours": biased_attention, **_peers(settings)}.items()
            }
            elements = batch * heads * (queries + keys) * (_SIZE + _VALUE_SIZE)
            yield Case(
                f"{batch}x{heads}, {queries} on {keys}",
                backward,
                backends,
                contenders.pop("ours"),
                contenders,
                moved_bytes=elements * settings.dtype.itemsize * (3 if backward else 1),
                flops=flops.biased_attention(*(inputs[name].shape for name in "qkv"))
                * (3 if backward else 1),
            )
