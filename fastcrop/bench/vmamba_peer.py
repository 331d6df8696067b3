"""VMamba's own code, when its `classification/models` folder is on PYTHONPATH."""

import importlib
import importlib.util
import io
import warnings
from contextlib import redirect_stdout
from functools import cache
from typing import Any

import torch


@cache
def _import() -> Any:
    if not all(importlib.util.find_spec(name) for name in ("vmamba", "csm_triton", "csms6s")):
        return None
    with warnings.catch_warnings(action="ignore"), redirect_stdout(io.StringIO()):
        return importlib.import_module("vmamba")


def is_installed() -> bool:
    return _import() is not None


def has_kernel(device: torch.device) -> bool:
    return device.type == "cuda" and importlib.import_module("csms6s").WITH_SELECTIVESCAN_OFLEX


def label(device: torch.device) -> str:
    return "VMamba oflex" if has_kernel(device) else "VMamba PyTorch"


def load(device: torch.device) -> Any:
    """The model file, with the fastest scan that it has for `device`."""
    vmamba = _import()
    copies, scans = importlib.import_module("csm_triton"), importlib.import_module("csms6s")
    # It would send CPU tensors to whichever CUDA extension imports.
    vmamba.selective_scan_fn = scans.selective_scan_fn if has_kernel(device) else scans.selective_scan_torch
    if device.type == "cuda":
        vmamba.cross_scan_fn, vmamba.cross_merge_fn = copies.cross_scan_fn, copies.cross_merge_fn
    else:  # those wrappers select a CUDA device, so call what they would call
        vmamba.cross_scan_fn = lambda x, **_: copies.CrossScanF.apply(x, True, True, False, 0)
        vmamba.cross_merge_fn = lambda y, **_: copies.CrossMergeF.apply(y, True, True, False, 0)
    return vmamba
