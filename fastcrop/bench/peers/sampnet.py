"""SAMP-Net's own code, when its `SAMPNet` folder is on PYTHONPATH.

Its scripts need a GPU and fixed paths, so their loops are repeated here around its dataset, model and losses.
`tuned` adds what a user of PyTorch could: channels-last, fused Adam, and workers that stay and pin memory.
"""

import importlib
import importlib.util
import io
import os
import sys
import warnings
from contextlib import redirect_stdout
from functools import cache
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

import torch
from torch.utils.data import DataLoader

from fastcrop.bench.harness.case import Settings
from fastcrop.bench.harness.swapping import swapped
from fastcrop.bench.harness.timing import Work

_NEEDED = ("samp_net", "samp_module", "cadb_dataset", "torchvision", "cv2")


def is_installed() -> bool:
    return all(importlib.util.find_spec(name) for name in _NEEDED)


@cache
def load() -> SimpleNamespace:
    """Their `network` and `dataset` modules, and their `Config`."""
    # Importing their configuration asserts that the dataset is where it is on their machine.
    with swapped(os.path, "exists", lambda path: str(path).endswith("CADB_Dataset")), _quietly():
        config: ModuleType = importlib.import_module("config")
    with warnings.catch_warnings():  # they silence all of them
        network, dataset = importlib.import_module("samp_net"), importlib.import_module("cadb_dataset")
    del sys.modules["config"]  # other projects have a module of that name
    return SimpleNamespace(network=network, dataset=dataset, Config=config.Config)


def configuration(**settings: Any) -> Any:
    config = load().Config()
    vars(config).update(settings)
    return config


def model(**settings: Any) -> Any:
    """With random weights. `settings` replace those of their `Config`."""
    with warnings.catch_warnings(action="ignore"), _quietly():
        return load().network.SAMPNet(configuration(**settings), pretrained=False)


def score(root: Path, names: list[str], weights: Path, settings: Settings, *, tuned: bool) -> list[float]:
    network = model()
    network.load_state_dict(torch.load(weights, map_location="cpu", weights_only=True))
    network.to(settings.device, memory_format=_layout(tuned)).eval()
    loader, scores = _loader(root, "test", settings, tuned), []
    loader.dataset.image_list = names
    with torch.no_grad():
        for image, _, _, saliency, _ in loader:
            distribution = network(image.to(settings.device), saliency.to(settings.device))[2]
            scores += (distribution.cpu() @ torch.arange(1.0, 6)).tolist()
    return scores


def epoch(root: Path, settings: Settings, *, tuned: bool) -> Work:
    config, code = configuration(), load().network
    network = model().to(settings.device, memory_format=_layout(tuned))
    head = [parameter for name, parameter in network.named_parameters() if not name.startswith("backbone.")]
    groups = [{"params": head}, {"params": network.backbone.parameters(), "lr": config.lr / 100}]
    optimizer = torch.optim.Adam(groups, config.lr, weight_decay=config.weight_decay, fused=tuned or None)
    emd_loss, attribute_loss = code.EMDLoss(), code.AttributeLoss(config.attribute_weight)
    loader = _loader(root, "train", settings, tuned)

    def run() -> None:
        for batch in loader:
            image, _, true, saliency, labels, beta = (
                x.to(settings.device, non_blocking=tuned) for x in batch
            )
            with settings.autocast():
                _, attributes, distribution = network(image, saliency)
                losses = emd_loss(true, distribution, beta), attribute_loss(labels, attributes)
            optimizer.zero_grad()
            (losses[0] + losses[1]).backward()
            optimizer.step()
            for loss in losses:  # they log both at every step
                loss.item()

    return run


def _loader(root: Path, split: str, settings: Settings, tuned: bool) -> Any:
    config = configuration(dataset_path=str(root))
    return DataLoader(
        load().dataset.CADBDataset(split, config),
        config.batch_size,
        shuffle=split == "train",
        num_workers=min(os.cpu_count() or 1, 16 if tuned else config.num_workers),
        pin_memory=tuned and settings.on_gpu,
        persistent_workers=tuned and split == "train",
    )


def _layout(tuned: bool) -> torch.memory_format:
    return torch.channels_last if tuned else torch.contiguous_format


def _quietly() -> redirect_stdout[io.StringIO]:
    return redirect_stdout(io.StringIO())
