"""VMamba-T (s1l8) as a whole, forward and as a classifier's forward and backward pass."""

import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from fastcrop.bench import vmamba_peer
from fastcrop.bench.case import Case, Contender, Settings, differentiated
from fastcrop.ops.ss2d import backends, ss2d
from fastcrop.training import create_model

TITLE = "VMamba-T"
_VARIANT = "vmamba_tiny_s1l8"


def _shapes(settings: Settings) -> list[tuple[int, int, bool]]:
    """Batch, image size, and whether backward is run too."""
    if settings.on_gpu:
        return [(16, 512, True)] if settings.quick else [(16, 512, False), (16, 512, True), (128, 224, True)]
    return [(1, 512, False)] if settings.quick else [(1, 224, False), (1, 512, False), (1, 224, True)]


def cases(settings: Settings) -> Iterator[Case]:
    # Evaluation mode differs only in stochastic depth, which would keep the outputs from being compared.
    model = create_model(_VARIANT).to(settings.device).eval()
    original = None
    if vmamba_peer.is_installed():
        original = getattr(vmamba_peer.load(settings.device), _VARIANT)().to(settings.device).eval()
        original.load_state_dict(model.state_dict())

    for batch, size, backward in _shapes(settings):
        images = torch.randn(batch, 3, size, size, device=settings.device)
        ours, peers = _work(model, images, backward, settings), {}
        if original is not None:
            replayable = vmamba_peer.has_kernel(settings.device)
            peers[vmamba_peer.label(settings.device)] = Contender(
                _work(original, images, backward, settings), replayable
            )
        passes = 3 if backward else 1
        yield Case(
            f"{batch}x{size}x{size}",
            backward,
            backends,
            Contender(ours),
            peers,
            moved_bytes=images.nbytes + passes * sum(parameter.nbytes for parameter in model.parameters()),
            flops=passes * _forward_flops(images),
            remark=None if settings.on_gpu or backward else partial(_share_of_cores, ours),
        )


def _work(model: nn.Module, images: Tensor, backward: bool, settings: Settings) -> Callable[[], Tensor]:
    return differentiated(lambda: model(images), {}, list(model.parameters()) if backward else [], settings)


def _forward_flops(images: Tensor) -> int:
    with torch.device("meta"):
        model = create_model(_VARIANT)
    with FlopCounterMode(display=False) as counter:
        model(images.to("meta"))
    return counter.get_total_flops()


def _share_of_cores(work: Callable[[], Tensor]) -> str:
    """Timed in place, where the cores meet the caches as the other layers leave them."""
    in_cores: list[float] = []

    def timed(*args: Any, **options: Any) -> Tensor:
        start = time.perf_counter()
        output = ss2d(*args, **options)
        in_cores.append(time.perf_counter() - start)
        return output

    def share() -> float:
        in_cores.clear()
        start = time.perf_counter()
        work()
        return sum(in_cores) / (time.perf_counter() - start)

    with mock.patch("fastcrop.nn.ss2d.ss2d", timed):
        return f"the SS2D cores take {statistics.median(share() for _ in range(5)):.1%} of fastcrop's time"
