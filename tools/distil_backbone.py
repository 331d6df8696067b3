"""Pretrain the small-vmamba preset's backbone: python -m tools.distil_backbone DATA OUT.safetensors

There is no ImageNet checkpoint of so small a VMamba, and scores alone teach a random one next to nothing.
So it learns to predict an ImageNet ResNet-18's features, on the training images of a dataset like CADB.
"""

from argparse import ArgumentParser
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastcrop.training import save_model
from fastcrop.training.backbones import VMamba
from fastcrop.training.backbones.pretrained import imagenet_resnet_file, pretrained_resnet
from fastcrop.training.photos import normalise
from fastcrop.training.recipe import Split
from fastcrop.training.sampnet.presets import PRESETS
from fastcrop.training.sampnet.recipe import ScoreRecipe

_BATCH, _RATE = 16, 3e-3


@torch.no_grad()
def teacher_features(data: Split) -> Tensor:
    """The third stage's, which has the student's stride: channels-last, and each channel standardised."""
    teacher = nn.Sequential(*pretrained_resnet(imagenet_resnet_file()))[:-1].eval()
    batches = (normalise(data.batch(part)["pixels"]) for part in torch.arange(len(data)).split(_BATCH))
    features = torch.cat([teacher(images) for images in batches])
    return F.batch_norm(features, None, None, training=True).permute(0, 2, 3, 1)


def distil(student: VMamba, data: Split, targets: Tensor, epochs: int) -> None:
    head = nn.Linear(student.config.widths[-1], targets.shape[-1])
    optimizer = torch.optim.AdamW([*student.parameters(), *head.parameters()], fused=True)
    steps = epochs * -(-len(data) // _BATCH)
    rates = torch.optim.lr_scheduler.OneCycleLR(optimizer, _RATE, steps, pct_start=0.1)
    for epoch in range(epochs):
        total = 0.0
        for indices in torch.randperm(len(data)).split(_BATCH):
            features = student.forward_features(normalise(data.batch(indices)["pixels"]))
            loss = F.mse_loss(head(features), targets[indices])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            rates.step()
            total += loss.item() * len(indices)
        print(
            f"epoch {epoch + 1}/{epochs}: {1 - total / len(data):.1%} of the variance explained", flush=True
        )


def main(argv: Sequence[str] | None = None) -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a dataset in CADB's layout")
    parser.add_argument("out", type=Path, help="a new .safetensors file, for --backbone-weights")
    parser.add_argument("--epochs", type=int, default=3, metavar="N", help="default: 3")
    args = parser.parse_args(argv)
    if args.epochs < 1:
        parser.error(f"--epochs must be at least 1, got {args.epochs}")
    if args.out.exists() or args.out.suffix != ".safetensors" or not args.out.parent.is_dir():
        parser.error(f"out must be a new .safetensors file in a folder that exists, got {args.out}")
    torch.manual_seed(0)
    config = replace(PRESETS["small-vmamba"].config, attributes=False)
    assert config.backbone is not None
    try:
        data = ScoreRecipe(args.data, config, weighted_emd=False).load("train")
        targets = teacher_features(data)
    except (OSError, ValueError) as error:
        parser.exit(1, f"{error}\n")
    distil(student := VMamba(config.backbone), data, targets, args.epochs)
    save_model(student, args.out)


if __name__ == "__main__":
    main()
