"""Models by name, and from files."""

from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from fastcrop.training.aescrop.classifier import CompositionClassifier
from fastcrop.training.aescrop.network import AesCrop, AesCropConfig, Detector
from fastcrop.training.backbones import VARIANTS, VMamba, VMambaConfig
from fastcrop.training.backbones.vmamba import EncoderConfig
from fastcrop.training.ranker.network import Ranker, RankerConfig
from fastcrop.training.ranker.teacher import Teacher, TeacherConfig
from fastcrop.training.runtime.storage import read_tensors
from fastcrop.training.sampnet.network import SAMPNet, SAMPNetConfig
from fastcrop.training.weights import load_exactly

_MODELS: dict[str, tuple[Any, Any]] = {
    AesCrop.architecture: (AesCrop, AesCropConfig()),
    CompositionClassifier.architecture: (CompositionClassifier, EncoderConfig()),
    Detector.architecture: (Detector, AesCropConfig(prior="none")),
    Ranker.architecture: (Ranker, RankerConfig()),
    Teacher.architecture: (Teacher, TeacherConfig()),
    SAMPNet.architecture: (SAMPNet, SAMPNetConfig()),
    VMamba.architecture: (VMamba, VMambaConfig()),
    **{name: (VMamba, config) for name, config in VARIANTS.items()},
}


def create_model(name: str, *, backend: str | None = None, **overrides: Any) -> Any:
    """A model with random weights. `overrides` replace fields of its configuration."""
    if name not in _MODELS:
        raise ValueError(f"name must be one of {', '.join(_MODELS)}, got {name!r}")
    build, config = _MODELS[name]
    options = [field.name for field in fields(config)]
    if unknown := [option for option in overrides if option not in options]:
        raise ValueError(f"{name} has no option {unknown[0]!r}; it has {', '.join(options)}")
    return build(replace(config, **overrides), backend=backend)


def load_model(path: str | Path, *, backend: str | None = None) -> Any:
    """The model that `save_model` or a training run wrote: on the CPU, in float32, in evaluation mode."""
    path = Path(path)
    state, record = read_tensors(path, "weights")
    try:
        model = create_model(record["architecture"], backend=backend, **record["config"])
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(f"{path} describes a model that this fastcrop cannot build: {error}") from error
    load_exactly(model, state, path)
    return model.eval()
