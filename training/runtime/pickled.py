"""Reading the weights in a file from `torch.save`, without running anything that the file names."""

import pickle
from collections import OrderedDict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor


class _Ignored:
    """Takes the place of a training framework's object, and of the function that would rebuild it."""

    def __init__(self, *_: object) -> None:
        pass

    def __setstate__(self, _: object) -> None:
        pass


# What VMamba, timm and OpenMMLab save beside the weights: options, and the history of logged values.
_DICTIONARIES = ("yacs.config.CfgNode", "mmengine.config.config.ConfigDict")
_OBJECTS = (
    *("argparse.Namespace", "builtins.getattr", "mmengine.logging.history_buffer.HistoryBuffer"),
    *(f"numpy.{core}.multiarray.{name}" for core in ("core", "_core") for name in ("_reconstruct", "scalar")),
    *("numpy.dtype", "numpy.ndarray"),
)
_STAND_INS: list[Any] = [(OrderedDict, name) for name in _DICTIONARIES]
_STAND_INS += [(_Ignored, name) for name in _OBJECTS]


def read_pickled(path: Path, key: str = "model") -> dict[str, Tensor]:
    """The state dict: the whole file, or its entry `key`. "model" also finds a "state_dict"."""
    with path.open("rb") as file, torch.serialization.safe_globals(_STAND_INS):
        try:
            contents = torch.load(file, map_location="cpu", weights_only=True)
        except (pickle.UnpicklingError, RuntimeError, EOFError, LookupError, ValueError, OSError) as error:
            raise ValueError(
                f"{path} is damaged, is not a checkpoint, or holds objects that are not safe to load"
            ) from error
    keys = (key, "state_dict") if key == "model" else (key,)
    if isinstance(contents, dict):
        state = next((contents[name] for name in keys if name in contents), contents)
        if isinstance(state, dict) and all(
            type(k) is str and isinstance(t, Tensor) for k, t in state.items()
        ):
            return {name.removeprefix("module."): t for name, t in state.items()}  # DataParallel adds it
    raise ValueError(f"{path} holds no state dict, neither bare nor under {' or '.join(map(repr, keys))}")
