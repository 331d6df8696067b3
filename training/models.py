"""Models by name, and from files."""

from pathlib import Path
from typing import Any

from fastcrop.training.aescrop.anchored import AnchoredAesCrop
from fastcrop.training.aescrop.classifier import CompositionClassifier
from fastcrop.training.aescrop.network import AesCrop, Detector
from fastcrop.training.backbones import VARIANTS, VMamba
from fastcrop.training.backbones.pretrained import imagenet_vmamba_file, load_pretrained
from fastcrop.training.crops.teacher.network import Teacher
from fastcrop.training.ranker.network import Ranker
from fastcrop.training.runtime.pickled import read_pickled
from fastcrop.training.sampnet.checkpoint import authors_file
from fastcrop.training.sampnet.network import SAMPNet
from fastcrop.training.weights import load_as, load_exactly, with_options

_KINDS: tuple[Any, ...] = (
    AesCrop,
    AnchoredAesCrop,
    CompositionClassifier,
    Detector,
    Ranker,
    Teacher,
    SAMPNet,
    VMamba,
)
_MODELS = {kind.architecture: (kind, kind.default_config) for kind in _KINDS}
_MODELS |= {name: (VMamba, config) for name, config in VARIANTS.items()}


def create_model(name: str, *, pretrained: bool = False, backend: str | None = None, **overrides: Any) -> Any:
    """A model in training mode. `overrides` replace fields of its configuration.

    Its weights are random, unless `pretrained` asks for the authors' VMamba or SAMP-Net, which are downloaded
    once. A VMamba with another `num_classes` gets a new head.
    """
    if name not in _MODELS:
        raise ValueError(f"name must be one of {', '.join(_MODELS)}, got {name!r}")
    kind, config = _MODELS[name]
    model = kind(with_options(config, overrides, name), backend=backend)
    if pretrained and kind is VMamba:
        head = model.config.num_classes == config.num_classes
        load_pretrained(model, imagenet_vmamba_file(model.config), head=head)
    elif pretrained and kind is SAMPNet:
        path = authors_file()
        load_exactly(model, read_pickled(path), path)
    elif pretrained:
        raise ValueError(f"pretrained weights exist for sampnet and the VMambas, not for {name}")
    return model


def load_model(path: str | Path, *, backend: str | None = None) -> Any:
    """The model that `save_model` or a training run wrote: on the CPU, in float32, in evaluation mode."""
    return load_as(path, _KINDS, "one that this fastcrop can build", backend=backend)
