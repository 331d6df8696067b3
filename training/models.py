"""Models by name, and from files."""

from pathlib import Path
from typing import Any

from fastcrop.training.aescrop.classifier import CompositionClassifier
from fastcrop.training.aescrop.network import AesCrop, Detector
from fastcrop.training.backbones import VARIANTS, VMamba
from fastcrop.training.ranker.network import Ranker
from fastcrop.training.ranker.teacher import Teacher
from fastcrop.training.sampnet.network import SAMPNet
from fastcrop.training.weights import load_as, with_options

_KINDS: tuple[Any, ...] = (AesCrop, CompositionClassifier, Detector, Ranker, Teacher, SAMPNet, VMamba)
_MODELS = {kind.architecture: (kind, kind.default_config) for kind in _KINDS}
_MODELS |= {name: (VMamba, config) for name, config in VARIANTS.items()}


def create_model(name: str, *, backend: str | None = None, **overrides: Any) -> Any:
    """A model with random weights. `overrides` replace fields of its configuration."""
    if name not in _MODELS:
        raise ValueError(f"name must be one of {', '.join(_MODELS)}, got {name!r}")
    kind, config = _MODELS[name]
    return kind(with_options(config, overrides, name), backend=backend)


def load_model(path: str | Path, *, backend: str | None = None) -> Any:
    """The model that `save_model` or a training run wrote: on the CPU, in float32, in evaluation mode."""
    return load_as(path, _KINDS, "one that this fastcrop can build", backend=backend)
