"""SAMP-Net's own code, when its `SAMPNet` folder is on PYTHONPATH."""

import importlib
import importlib.util
import io
import sys
import warnings
from contextlib import redirect_stdout
from functools import cache
from types import ModuleType, SimpleNamespace
from typing import Any
from unittest import mock

_NEEDED = ("samp_net", "samp_module", "cadb_dataset", "torchvision", "cv2")


def is_installed() -> bool:
    return all(importlib.util.find_spec(name) for name in _NEEDED)


@cache
def load() -> SimpleNamespace:
    """Their `network` and `dataset` modules, and their `Config`."""
    # Importing their configuration asserts that the dataset is where it is on their machine.
    with mock.patch("os.path.exists", lambda path: str(path).endswith("CADB_Dataset")), _quietly():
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


def _quietly() -> redirect_stdout[io.StringIO]:
    return redirect_stdout(io.StringIO())
