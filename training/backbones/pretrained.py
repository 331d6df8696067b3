"""Starting a backbone from a file of trained weights."""

import pickle
from collections import OrderedDict
from pathlib import Path

import torch
from torch import Tensor

from fastcrop.training.backbones.vmamba import VMamba, current_name
from fastcrop.training.storage import read_tensors
from fastcrop.training.weights import load_exactly

_HEAD = "classifier.head."


def load_pretrained(model: VMamba, path: str | Path, *, head: bool = True, key: str = "model") -> None:
    """Load one of the VMamba authors' checkpoints, or a `.safetensors` file from `save_model`.

    Every tensor must fit, or nothing is loaded.

    Args:
        head: False keeps the model's own head, to train it on other classes.
        key: The entry of a checkpoint to read; "model_ema" holds the averaged weights.
    """
    path = Path(path)
    state = read_tensors(path, "weights")[0] if path.suffix == ".safetensors" else _read_pickled(path, key)
    state = {current_name(name): tensor for name, tensor in state.items()}
    if not head or model.config.num_classes == 0:
        state = {name: tensor for name, tensor in state.items() if not name.startswith(_HEAD)}
        state |= model.classifier.head.state_dict(prefix=_HEAD)
    load_exactly(model, state, path)


def _read_pickled(path: Path, key: str) -> dict[str, Tensor]:
    # The checkpoints carry their training configuration, a dict subclass that a plain one can stand in for.
    with path.open("rb") as file, torch.serialization.safe_globals([(OrderedDict, "yacs.config.CfgNode")]):
        try:
            contents = torch.load(file, map_location="cpu", weights_only=True)
        except (pickle.UnpicklingError, RuntimeError, EOFError, LookupError, ValueError, OSError) as error:
            raise ValueError(
                f"{path} is damaged, is not a checkpoint, or holds objects that are not safe to load"
            ) from error
    state = contents.get(key, contents) if isinstance(contents, dict) else None
    if not isinstance(state, dict) or not all(isinstance(value, Tensor) for value in state.values()):
        raise ValueError(f"{path} holds no state dict, neither bare nor under {key!r}")
    return state
