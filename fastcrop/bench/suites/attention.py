"""Biased attention, at AesCrop's shape and at a long one."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import product

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import flex_attention

from fastcrop import flops
from fastcrop.bench.harness.case import Case, Contender, Settings, differentiated, in_bf16
from fastcrop.ops.attention import backends, biased_attention
from fastcrop.testing import attention_inputs

TITLE = "Biased attention"

Row = tuple[int, int, int, int, bool]  # batch, heads, queries, keys, and whether backward is run too

_SHAPES = [(16, 8, 90, 256), (1, 8, 90, 256), (2, 8, 900, 4096)]
_GPU_SHAPES = [(128, 8, 90, 240)]
_SIZE, _VALUE_SIZE = 64, 32
# With their head size. These suit the CPU's flash kernel best, and ours was not tuned to them.
_EQUAL_HEADS = [((1, 12, 577, 577), 64), ((4, 6, 100, 300), 48), ((4, 8, 1, 2000), 128)]


def _sdpa(q: Tensor, k: Tensor, v: Tensor, prior: Tensor, backend: SDPBackend, pad_v: bool = False) -> Tensor:
    bias = prior.log().to(q.dtype)[:, None, None]
    with sdpa_kernel(backend):
        if pad_v and (padding := q.shape[3] - v.shape[3]):  # the CPU's flash kernel wants equal head sizes
            return F.scaled_dot_product_attention(q, k, F.pad(v, (0, padding)), bias)[..., :-padding]
        return F.scaled_dot_product_attention(q, k, v, bias)


def _folded(q: Tensor, k: Tensor, v: Tensor, prior: Tensor) -> Tensor:
    """The GPU's flash kernel takes no bias, so that rides in a column of k; 8 is its unit of size."""
    bias = (prior.log() * _SIZE**0.5 / 8).to(k.dtype)[:, None, :, None].expand(*k.shape[:3], 8)
    q, k, v = F.pad(q, (0, 8), value=1), torch.cat([k, bias], 3), F.pad(v, (0, _SIZE + 8 - _VALUE_SIZE))
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        return F.scaled_dot_product_attention(q, k, v, scale=_SIZE**-0.5)[..., :_VALUE_SIZE]


def _flex(q: Tensor, k: Tensor, v: Tensor, prior: Tensor) -> Tensor:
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
    peers["SDPA flash, folded"] = _folded
    if not settings.quick:
        torch.compiler.reset()  # past Dynamo's limit of shapes it would silently run uncompiled
        peers["FlexAttention"] = torch.compile(_flex, dynamic=False, fullgraph=True)
    return peers


def rows(settings: Settings) -> list[Row]:
    shapes = _SHAPES[:1] if settings.quick else _SHAPES + _GPU_SHAPES * settings.on_gpu
    return [(*shape, backward) for shape in shapes for backward in (False, True)]


def cases(settings: Settings) -> Iterator[Case]:
    yield from (case(row, settings) for row in rows(settings))
    if not (settings.on_gpu or settings.quick):
        for (shape, size), backward in product(_EQUAL_HEADS, (False, True)):
            yield case((*shape, backward), settings, size, size)
    yield from in_bf16(case, rows(settings)[:4], settings)


def case(row: Row, settings: Settings, size: int = _SIZE, value_size: int = _VALUE_SIZE) -> Case:
    batch, heads, queries, keys, backward = row
    inputs = attention_inputs(*row[:-1], size, value_size, dtype=settings.dtype, device=settings.device)
    wanted = [inputs[name].requires_grad_() for name in "qkv"] if backward else []
    contenders = {
        name: Contender(differentiated(function, inputs, wanted, settings))
        for name, function in {"ours": biased_attention, **_peers(settings)}.items()
    }
    elements, passes = batch * heads * (queries + keys) * (size + value_size), 3 if backward else 1
    return Case(
        f"{batch}x{heads}, {queries} on {keys}" + f", size {size}" * (size == value_size),
        backward,
        backends,
        contenders.pop("ours"),
        contenders,
        moved_bytes=passes * elements * settings.dtype.itemsize,
        flops=passes * flops.biased_attention(*(inputs[name].shape for name in "qkv")),
    )
