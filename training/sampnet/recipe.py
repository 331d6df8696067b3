"""Training SAMP-Net on CADB: what the trainer needs to know about the task."""

from argparse import ArgumentParser
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from fastcrop.training.backbones import VMamba, load_pretrained
from fastcrop.training.backbones.pretrained import backbone_file, imagenet_resnet_file, pretrained_resnet
from fastcrop.training.data import cadb
from fastcrop.training.data.cache import Photos, file_fingerprint, fingerprint
from fastcrop.training.recipe import Batch, Figures, Recipe, Split
from fastcrop.training.runtime.extras import import_extra
from fastcrop.training.sampnet.inputs import assess, read_inputs
from fastcrop.training.sampnet.loss import score_losses
from fastcrop.training.sampnet.metrics import constant_metrics, score_metrics
from fastcrop.training.sampnet.network import SAMPNet, SAMPNetConfig
from fastcrop.training.sampnet.presets import PRESETS

_SWITCHES = {
    "weighted_emd": "weigh every image alike (beta = 1)",
    "pattern_weights": "add up the patterns' vectors",
    "saliency": "pool the features alone",
    "attributes": "no attribute branch or loss",
    "attentional_fusion": "join attribute and composition features as they are",
}


@dataclass
class ScoreRecipe(Recipe):
    """Without `backbone_weights`, ResNet-18 starts from ImageNet, and only `from_scratch` allows less."""

    config: SAMPNetConfig
    backbone_weights: Path | None = None
    from_scratch: bool = False
    weighted_emd: bool = True

    monitor = "emd_1"
    lower_is_better = True
    summary = "Train the SAMP-Net composition scorer on CADB."
    dataset = "CADB_Dataset, as downloaded"
    presets = PRESETS

    @classmethod
    def add_flags(cls, parser: ArgumentParser) -> None:
        add = parser.add_argument
        add("--backbone", metavar="NAME", help="resnet18 or a VMamba variant, in place of the preset's")
        add(
            "--backbone-weights",
            type=Path,
            metavar="FILE",
            help="a checkpoint, or imagenet (ResNet-18's default) to download one",
        )
        add("--from-scratch", action="store_true", default=None, help="allow a backbone with random weights")
        add(
            "--patterns",
            nargs="*",
            metavar="NAME",
            help="in place of the preset's; none averages the whole map",
        )
        for name, summary in _SWITCHES.items():
            add(f"--no-{name.replace('_', '-')}", dest=name, action="store_false", default=None, help=summary)

    def build_model(self) -> SAMPNet:
        # Now, not after a download and a pass over the whole dataset.
        import_extra("scipy.stats")
        self._labels("train")
        start, model = self._start, SAMPNet(self.config)
        if start is not None and isinstance(model.backbone, VMamba):
            load_pretrained(model.backbone, start)
        elif start is not None:
            model.backbone = nn.Sequential(*pretrained_resnet(start))
        return model

    @cached_property
    def _start(self) -> Path | None:
        if self.backbone_weights is not None or self.from_scratch:
            return backbone_file(self.backbone_weights, self.config.backbone)
        if self.config.backbone is not None:
            raise ValueError(
                "a VMamba backbone needs its checkpoint: give --backbone-weights imagenet, "
                "--backbone-weights FILE, or --from-scratch with a --backbone-learning-rate to suit"
            )
        return imagenet_resnet_file()

    def inputs(self) -> dict[str, Any]:
        used = {
            cadb.SCORES_FILE: True,
            cadb.ATTRIBUTES_FILE: self.config.attributes,
            cadb.WEIGHTS_FILE: self.weighted_emd,
        }
        return {
            **{f"{split}_data": fingerprint(self._paths(split)) for split in ("train", "val")},
            "labels": fingerprint(self.root / name for name in used if used[name]),
            "backbone_weights": file_fingerprint(self._start),
        }

    def load(self, split: str) -> Split:
        labels, paths = self._labels(split), self._paths(split)
        settings = {"for": "sampnet", "size": self.config.image_size, "saliency": self.config.saliency}
        photos = Photos(paths, partial(read_inputs, config=self.config), settings)
        photos.build()
        return Split([path.name for path in paths], [photos], labels._asdict(), {"rated": labels.rated})

    def _paths(self, split: str) -> list[Path]:
        return cadb.image_paths(self.root, cadb.list_split(self.root, split))

    def _labels(self, split: str) -> cadb.Labels:
        """Only the loss reads attributes and weights."""
        return cadb.read_labels(
            self.root,
            cadb.list_split(self.root, split),
            attributes=split == "train" and self.config.attributes,
            weights=split == "train" and self.weighted_emd,
        )

    def losses(self, model: Any, batch: Batch) -> Batch:
        return score_losses(assess(model, batch), _as_labels(batch), batch["examples"], batch["rated"])

    def predict(self, model: Any, batch: Batch) -> Batch:
        return {"distributions": assess(model, batch).distribution}

    def figures(self, predictions: Batch, data: Split) -> Figures:
        return score_metrics(predictions["distributions"], _as_labels(data.labels))

    def baselines(self, data: Split) -> dict[str, Figures]:
        training = cadb.read_labels(self.root, cadb.list_split(self.root, "train"))
        return {"constant": constant_metrics(training, _as_labels(data.labels))}

    def notes(self) -> list[str]:
        start = self.backbone_weights or ("scratch, with random weights" if self.from_scratch else "ImageNet")
        return [
            f"Photographs are resized to {self.config.image_size} px. The backbone starts from {start}.",
            "The best epoch has the lowest emd_1 on validation images. The test images are not read.",
        ]


def _as_labels(tensors: Mapping[str, Tensor]) -> cadb.Labels:
    return cadb.Labels(*(tensors[name] for name in cadb.Labels._fields))
