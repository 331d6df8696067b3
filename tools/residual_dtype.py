"""Trains a small VMamba under bf16 autocast with each dtype of the residual stream, and compares them.

The task is to tell which of eight ways a noisy grating is turned. Runs of one seed start from the same
weights and see the same images. Usage: python -m tools.residual_dtype
"""

import math
from statistics import fmean
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastcrop.testing import relative_error
from fastcrop.training import create_model

STEPS, SEEDS, BATCH, SIDE, CLASSES = 300, 5, 16, 16, 8
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def gratings() -> tuple[Tensor, Tensor]:
    labels = torch.randint(CLASSES, (BATCH,))
    angle, line = labels.view(-1, 1, 1, 1) * math.pi / CLASSES, torch.arange(SIDE)
    phase = line * angle.cos() + line[:, None] * angle.sin() + 2 * math.pi * torch.rand_like(angle)
    return (phase.sin() + 0.7 * torch.randn(BATCH, 3, SIDE, SIDE)).to(DEVICE), labels.to(DEVICE)


def loss_of(model: nn.Module, images: Tensor, labels: Tensor, autocast: bool = True) -> Tensor:
    with torch.autocast(DEVICE, torch.bfloat16, enabled=autocast):
        return F.cross_entropy(model(images), labels)


def gradient(model: nn.Module, batch: tuple[Tensor, Tensor], autocast: bool) -> Tensor:
    grads = torch.autograd.grad(loss_of(model, *batch, autocast), list(model.parameters()))
    return torch.cat([grad.flatten() for grad in grads])


def train(seed: int, in_fp32: bool) -> tuple[float, float]:
    """The mean loss of the last quarter, and the final gradient's error against float32."""
    torch.manual_seed(seed)
    options: dict[str, Any] = {"width": 16, "depths": (2, 8), "num_classes": CLASSES, "drop_path_rate": 0.0}
    model = create_model("vmamba_tiny_s1l8", **options, residual_in_fp32=in_fp32).to(DEVICE)
    optimiser = torch.optim.AdamW(model.parameters(), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 3e-3, total_steps=STEPS)
    losses = []
    for _ in range(STEPS):
        optimiser.zero_grad()
        (loss := loss_of(model, *gratings())).backward()
        optimiser.step()
        schedule.step()
        losses.append(loss.item())
    batches = [gratings() for _ in range(8)]
    errors = [
        relative_error(gradient(model, batch, True), gradient(model, batch, False)) for batch in batches
    ]
    return fmean(losses[-STEPS // 4 :]), fmean(errors)


if __name__ == "__main__":
    for in_fp32 in True, False:
        losses, errors = zip(*(train(seed, in_fp32) for seed in range(SEEDS)), strict=True)
        by_seed = ", ".join(f"{loss:.3f}" for loss in losses)
        print(
            f"{in_fp32=}: loss {fmean(losses):.3f} ({by_seed}), gradient error {fmean(errors):.2%}",
            flush=True,
        )
