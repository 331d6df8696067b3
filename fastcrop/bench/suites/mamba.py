"""The whole Mamba block, at the shapes that vision models give it. Every contender has the same weights."""

from collections.abc import Callable, Iterator
from importlib import import_module
from importlib.util import find_spec

import torch
from torch import nn

from fastcrop import flops
from fastcrop.bench.harness.case import Case, Contender, Settings, differentiated
from fastcrop.nn import Mamba
from fastcrop.ops.selective_scan import backends

TITLE = "Mamba block"

Row = tuple[int, int, int]  # batch, L, d_model


def rows(settings: Settings) -> list[Row]:
    """Vim-T and Vim-S at 224 px, a long sequence from a U-Net's middle, and on a GPU a video."""
    if settings.on_gpu:
        return (
            [(128, 197, 192)]
            if settings.quick
            else [(128, 197, 192), (128, 197, 384), (2, 32768, 96), (16, 3137, 192)]
        )
    return [(1, 197, 192)] if settings.quick else [(8, 197, 192), (1, 197, 384), (2, 1024, 64)]


def cases(settings: Settings) -> Iterator[Case]:
    return (case(row, settings) for row in rows(settings))


def case(row: Row, settings: Settings) -> Case:
    batch, length, width = row
    torch.manual_seed(0)
    ours, x = Mamba(width), torch.randn(row, device=settings.device, requires_grad=True)

    def contender(make: Callable[[int], nn.Module], replayable: bool) -> Contender:
        layer = make(width)
        layer.load_state_dict(ours.state_dict())
        layer.to(settings.device)
        return Contender(
            differentiated(lambda x: layer(x), {"x": x}, [x, *layer.parameters()], settings), replayable
        )

    peers = (
        {"mamba_ssm": _mamba_ssm} if settings.on_gpu else {"mambapy": _mambapy, "transformers": _transformers}
    )
    u = batch, ours.d_inner, length
    weights = sum(weight.numel() for name, weight in ours.named_parameters() if name.endswith("weight"))
    return Case(
        f"{batch}x{length}x{width}",
        True,
        backends,
        contender(Mamba, True),
        {name: contender(make, settings.on_gpu) for name, make in peers.items() if _is_installed(name)},
        moved_bytes=4 * x.nbytes,
        flops=3
        * (2 * batch * length * weights + flops.selective_scan(u, u, ours.A_log.shape, u, u, u, u, u, True)),
    )


def _is_installed(peer: str) -> bool:
    """mamba_ssm takes its fused path only with causal_conv1d, and needs its own extension to be a peer."""
    needed = ("mamba_ssm", "causal_conv1d", "selective_scan_cuda") if peer == "mamba_ssm" else (peer,)
    return all(map(find_spec, needed))


def _mamba_ssm(width: int) -> nn.Module:
    return import_module("mamba_ssm").Mamba(width)


def _mambapy(width: int) -> nn.Module:
    module = import_module("mambapy.mamba")
    return module.MambaBlock(module.MambaConfig(width, n_layers=1))


def _transformers(width: int) -> nn.Module:
    module = import_module("transformers.models.mamba.modeling_mamba")
    return module.MambaMixer(module.MambaConfig(hidden_size=width, num_hidden_layers=1), layer_idx=0)
