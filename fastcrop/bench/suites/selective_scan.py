"""Mamba's scan, at the shapes that vision models give it."""

import importlib
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fastcrop import flops
from fastcrop.bench.harness.case import Case, Contender, Settings, differentiated, in_bf16
from fastcrop.ops.selective_scan import backends, selective_scan
from fastcrop.reference.selective_scan import selective_scan as reference_scan
from fastcrop.testing import scan_inputs

TITLE = "Selective scan"

Row = tuple[int, int, int, int, int]  # batch, dim, L, N, groups


def rows(settings: Settings) -> list[Row]:
    if settings.on_gpu:
        stages = [(384 << i, 3136 >> 2 * i) for i in ((0, 2) if settings.quick else range(4))]
        batches = (16,) if settings.quick else (16, 1, 128)
        shapes = [(batch, dim, length, N, 4) for N in (1, 16) for batch in batches for dim, length in stages]
        at_512 = [(16, 384 << i, 16384 >> 2 * i, 1, 4) for i in range(4)]
        return shapes if settings.quick else [*shapes, *at_512, (8, 1536, 2048, 16, 1)]
    if settings.quick:
        return [(2, 384, 196, 16, 1)]
    sizes = [(1, 384, 3136), (8, 768, 196), (2, 512, 1024), (3, 200, 257)]
    untuned = [(1, 768, 197, 16, 1), (5, 136, 777, 8, 1)]  # never timed while the kernel was written
    return [*((*size, states, 1) for states in (1, 16) for size in sizes), *untuned]


def cases(settings: Settings) -> Iterator[Case]:
    yield from (case(row, settings) for row in rows(settings))
    yield from in_bf16(case, [(1, 384, 3136, 1, 1), (8, 768, 196, 16, 1)], settings)


def case(row: Row, settings: Settings) -> Case:
    batch, dim, length, states, _ = row
    inputs = scan_inputs(*row, dtype=settings.dtype, device=settings.device)
    wanted = [tensor.requires_grad_() for tensor in inputs.values()]
    return Case(
        f"{batch}x{dim}x{length}, N={states}",
        True,
        backends,
        Contender(differentiated(partial(selective_scan, delta_softplus=True), inputs, wanted, settings)),
        _cuda_peers(inputs) if settings.on_gpu else _pytorch_peers(inputs, settings),
        moved_bytes=8 * inputs["u"].nbytes + 6 * inputs["B"].nbytes,
        flops=3 * flops.selective_scan(**{name: t.shape for name, t in inputs.items()}, delta_softplus=True),
    )


def _optional(module: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError:
        return None


def _cuda_peers(inputs: dict[str, Tensor]) -> dict[str, Contender]:
    u, delta, A, B, C, D, bias = (
        inputs[name].detach() for name in ["u", "delta", "A", "B", "C", "D", "delta_bias"]
    )
    dy = torch.randn_like(u)

    def mamba(extension: Any) -> Tensor:
        y, saved = extension.fwd(u, delta, A, B, C, D, None, bias, True)
        extension.bwd(u, delta, A, B, C, D, None, bias, dy, saved, None, None, True, False)
        return y

    def oflex(extension: Any) -> Tensor:
        y, saved = extension.fwd(u, delta, A, B, C, D, bias, True, 1, False)
        extension.bwd(u, delta, A, B, C, D, bias, dy, saved, True, 1)
        return y

    known = [
        ("mamba_ssm", "selective_scan_cuda", mamba),
        ("VMamba oflex", "selective_scan_cuda_oflex", oflex),
    ]
    return {
        name: Contender(partial(work, found)) for name, module, work in known if (found := _optional(module))
    }


def _pytorch_peers(inputs: dict[str, Tensor], settings: Settings) -> dict[str, Contender]:
    """Each gets the layout that suits it, made beforehand."""

    def peer(function: Callable[..., Tensor], *order: int) -> Contender:
        arranged = {
            name: tensor.detach().squeeze(1) if name in "BC" else tensor.detach()
            for name, tensor in inputs.items()
        }
        arranged |= {name: arranged[name].permute(order).contiguous() for name in ("u", "delta", "B", "C")}
        work = differentiated(function, arranged, [t.requires_grad_() for t in arranged.values()], settings)
        return Contender(lambda: work().permute([order.index(axis) for axis in range(3)]), False)

    peers = {"plain PyTorch": peer(lambda **given: reference_scan(**given, delta_softplus=True)[0], 0, 1, 2)}
    if _optional("mambapy.mamba"):
        peers["mambapy"] = peer(_mambapy, 0, 2, 1)
    if not settings.quick:
        peers["compiled PyTorch"] = peer(_compiled_loop, 2, 0, 1)
    return peers


def _mambapy(
    u: Tensor, delta: Tensor, A: Tensor, B: Tensor, C: Tensor, D: Tensor, delta_bias: Tensor
) -> Tensor:
    block = importlib.import_module("mambapy.mamba").MambaBlock
    return block.selective_scan(None, u, F.softplus(delta + delta_bias), A, B, C, D)


_UNROLLED = 16


def _some_steps(h: Tensor, u: Tensor, dt: Tensor, B: Tensor, C: Tensor, A: Tensor) -> tuple[Tensor, Tensor]:
    outputs = []
    for u_t, dt_t, B_t, C_t in zip(u.unbind(), dt.unbind(), B.unbind(), C.unbind(), strict=True):
        h = torch.exp(dt_t[:, None] * A) * h + (dt_t * u_t)[:, None] * B_t[..., None]
        outputs.append((h * C_t[..., None]).sum(1))
    return h, torch.stack(outputs)


@cache
def _compiled_steps(*_shape: int) -> Callable[..., tuple[Tensor, Tensor]]:
    torch.compiler.reset()  # each shape compiles afresh, and must not count against Dynamo's limit
    return torch.compile(_some_steps, dynamic=False, fullgraph=True)


def _compiled_loop(
    u: Tensor, delta: Tensor, A: Tensor, B: Tensor, C: Tensor, D: Tensor, delta_bias: Tensor
) -> Tensor:
    """A loop over compiled runs of steps, with channels innermost so that Inductor vectorises them."""
    (length, batch, _), A = u.shape, A.T.contiguous()
    sequences = u, F.softplus(delta + delta_bias), B, C
    runs = (F.pad(s, (0, 0, 0, 0, 0, -length % _UNROLLED)).split(_UNROLLED) for s in sequences)
    h, outputs, steps = u.new_zeros(batch, *A.shape, requires_grad=True), [], _compiled_steps(batch, *A.shape)
    for run in zip(*runs, strict=True):
        h, y = steps(h, *run, A)
        outputs.append(y)
    return torch.cat(outputs)[:length] + D * u
