"""VMamba-T (s1l8) as a whole, forward and as a classifier's forward and backward pass."""

import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from fastcrop.bench.harness.case import Case, Contender, Settings, differentiated
from fastcrop.bench.harness.swapping import swapped
from fastcrop.bench.peers import vmamba as vmamba_peer
from fastcrop.nn import fusion
from fastcrop.ops.ss2d import backends, ss2d
from fastcrop.training import create_model

TITLE = "VMamba-T"
_VARIANT = "vmamba_tiny_s1l8"

Row = tuple[int, int, bool, bool]  # batch, image size, whether backward is run too, and whether compiled


def rows(settings: Settings) -> list[Row]:
    if not settings.on_gpu:
        shapes = (
            [(1, 512, False)]
            if settings.quick
            else [(1, 224, False), (1, 512, False), (1, 224, True), (8, 224, True)]
        )
        return [(*shape, False) for shape in shapes]
    if settings.quick:
        return [(16, 512, True, False)]
    steps = [(*shape, True, compiled) for compiled in (False, True) for shape in [(16, 512), (128, 224)]]
    return [(16, 512, False, False), *steps]


def cases(settings: Settings) -> Iterator[Case]:
    return (case(row, settings) for row in rows(settings))


def case(row: Row, settings: Settings) -> Case:
    (batch, size, backward, compiled), device = row, settings.device
    # Evaluation mode differs only in stochastic depth, which would keep the outputs from being compared.
    models = {"ours": create_model(_VARIANT).to(device).eval()}
    if vmamba_peer.runs_on(device):
        original = getattr(vmamba_peer.load(device), _VARIANT)().to(device).eval()
        original.load_state_dict(models["ours"].state_dict())
        models[vmamba_peer.label(device)] = original
    if compiled:
        torch.compiler.reset()  # past Dynamo's limit of shapes it would silently run uncompiled
        for model in models.values():
            model.compile(dynamic=False)

    images, passes = torch.randn(batch, 3, size, size, device=device), 3 if backward else 1
    works = {name: _work(model, images, backward, settings) for name, model in models.items()}
    ours = works.pop("ours")
    return Case(
        f"{batch}x{size}x{size}{', compiled' * compiled}",
        backward,
        backends,
        Contender(ours),
        {name: Contender(work, replayable=settings.on_gpu) for name, work in works.items()},
        moved_bytes=images.nbytes + passes * sum(weight.nbytes for weight in models["ours"].parameters()),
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

    with swapped(fusion, "ss2d", timed):
        return f"the SS2D cores take {statistics.median(share() for _ in range(5)):.1%} of fastcrop's time"
