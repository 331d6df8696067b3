"""Writing a model's weights with its configuration, and putting weights into a model."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, fields, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fastcrop.training.runtime.storage import read_tensors, write_tensors


def describe(model: Any) -> dict[str, Any]:
    """What rebuilds a model: `create_model(architecture, **config)`."""
    return {"architecture": model.architecture, "config": asdict(model.config)}


def save_model(model: nn.Module, path: str | Path, *, dtype: torch.dtype | None = None) -> None:
    """Save a model from `create_model` as one safetensors file. `dtype=torch.float16` halves it."""
    state = {name: t.to(dtype) if t.is_floating_point() else t for name, t in model.state_dict().items()}
    write_tensors(Path(path), "weights", state, describe(model))


def with_options(config: Any, options: Mapping[str, Any], name: str) -> Any:
    """A model's configuration with some fields replaced."""
    known = [field.name for field in fields(config)]
    if unknown := [option for option in options if option not in known]:
        raise ValueError(f"{name} has no option {unknown[0]!r}; it has {', '.join(known)}")
    return replace(config, **options)


def load_as(path: str | Path, kinds: Sequence[Any], wanted: str, *, backend: str | None = None) -> Any:
    """The model in a weights file, which must be of one of those classes; `wanted` names them for an error.

    It is on the CPU, in float32, in evaluation mode.
    """
    path = Path(path)
    state, record = read_tensors(path, "weights")
    architecture = record.get("architecture")
    kind = next((kind for kind in kinds if kind.architecture == architecture), None)
    if kind is None:
        raise ValueError(f"{path} holds a model of type {architecture}, not {wanted}")
    try:
        model = kind(with_options(kind.default_config, record["config"], kind.architecture), backend=backend)
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(f"{path} describes a model that this fastcrop cannot build: {error}") from error
    load_exactly(model, state, path)
    return model.eval()


def load_exactly(model: nn.Module, state: Mapping[str, Tensor], source: Path) -> None:
    """Load all of `state` into all of `model`, or raise before anything has changed."""
    wanted = {name: tuple(tensor.shape) for name, tensor in model.state_dict().items()}
    given = {name: tuple(tensor.shape) for name, tensor in state.items()}
    faults = [
        f"{name} is {given[name]} in the file and {shape} in the model"
        for name, shape in wanted.items()
        if name in given and given[name] not in (shape, (*shape, 1, 1))  # linear layers take 1x1 kernels
    ]
    faults += [f"the file lacks {name}" for name in wanted if name not in given]
    faults += [f"the model has no {name}" for name in given if name not in wanted]
    if faults:
        others = f" (and {len(faults) - 1} more differences)" if len(faults) > 1 else ""
        raise ValueError(f"{source} holds another model or variant: {faults[0]}{others}")
    model.load_state_dict(state)
