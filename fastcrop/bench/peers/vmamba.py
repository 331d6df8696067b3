"""VMamba's own code, when its `classification/models` folder is on PYTHONPATH."""

import importlib
import importlib.util
import io
import warnings
from collections.abc import Callable, Iterator
from contextlib import redirect_stdout
from functools import cache
from typing import Any

import torch
from torch import Tensor


@cache
def _import() -> Any:
    if not all(importlib.util.find_spec(name) for name in ("vmamba", "csm_triton", "csms6s")):
        return None
    with warnings.catch_warnings(action="ignore"), redirect_stdout(io.StringIO()):
        return importlib.import_module("vmamba")


def is_installed() -> bool:
    return _import() is not None


def runs_on(device: torch.device) -> bool:
    """On a GPU, only with its kernel: there its loop over steps is no baseline, and takes minutes."""
    return is_installed() and (
        device.type != "cuda" or importlib.import_module("csms6s").WITH_SELECTIVESCAN_OFLEX
    )


def advice(device: torch.device) -> Iterator[str]:
    if not is_installed():
        yield "To add VMamba's own code, put its classification/models folder on PYTHONPATH."
    elif not runs_on(device):
        yield "To add VMamba's own code on a GPU, build its oflex extension."


def label(device: torch.device) -> str:
    return "VMamba oflex" if device.type == "cuda" else "VMamba PyTorch"


def load(device: torch.device) -> Any:
    """The model file, with the fastest scan that it has for `device`."""
    vmamba = _import()
    copies, scans = importlib.import_module("csm_triton"), importlib.import_module("csms6s")
    if device.type == "cuda":
        vmamba.selective_scan_fn = scans.selective_scan_fn
        vmamba.cross_scan_fn, vmamba.cross_merge_fn = copies.cross_scan_fn, copies.cross_merge_fn
    else:  # those wrappers would select a CUDA extension and device, so call what they fall back to
        vmamba.selective_scan_fn = scans.selective_scan_torch
        vmamba.cross_scan_fn = lambda x, **_: copies.CrossScanF.apply(x, True, True, False, 0)
        vmamba.cross_merge_fn = lambda y, **_: copies.CrossMergeF.apply(y, True, True, False, 0)
    return vmamba


def core(device: torch.device, channels: int, rank: int, states: int) -> Callable[..., Tensor]:
    """Its fastest type, v05, from cross-scan to merge, taking `fastcrop.ss2d`'s arguments by name.

    It copies nothing for a map whose channels come first in memory, as it prefers.
    """
    layer = load(device).SS2D(channels, states, 1.0, rank, forward_type="v05_onnone_noz", channel_first=True)

    def scan(x: Tensor, **parameters: Tensor) -> Tensor:
        vars(layer).update(parameters)  # hides the layer's own
        return layer.forward_core(x.permute(0, 3, 1, 2).contiguous()).permute(0, 2, 3, 1)

    return scan
