"""What a run needs besides a GPU, so that it can stop in its first seconds and say what to bring."""

import importlib
from collections.abc import Callable, Mapping
from functools import cache, partial
from typing import NamedTuple

import torch

from fastcrop.bench.harness.case import Contender, first_line
from fastcrop.bench.peers import vmamba
from fastcrop.ops import native


class Need(NamedTuple):
    remedy: str
    probe: Callable[[], object]  # raises if it is missing
    suites: tuple[str, ...] = ()  # those whose rows have no ratio without it


def _module(name: str) -> Callable[[], object]:
    return partial(importlib.import_module, name)


def _vmamba() -> None:
    if not vmamba.runs_on(torch.device("cuda")):
        raise ImportError("it found no oflex extension" if vmamba.is_installed() else "it is not there")


_NEEDS = [
    Need("Install a torch that brings Triton", _module("triton")),
    Need("Install fastcrop where nvcc is on PATH, for its CUDA C++ backend", native.cuda_library),
    Need("Install fastcrop where a C++ compiler is on PATH, for its CPU backend", native.cpu_library),
    Need("Install the train extra", _module("scipy.optimize")),
    Need(
        "Build VMamba's oflex extension", _module("selective_scan_cuda_oflex"), ("ss2d", "scan", "backbone")
    ),
    Need("Put VMamba's classification/models on PYTHONPATH", _vmamba, ("ss2d", "backbone")),
    Need("Build mamba_ssm's scan", _module("selective_scan_cuda"), ("scan", "mamba")),
    Need("Install mamba_ssm", _module("mamba_ssm.modules.mamba_simple"), ("mamba",)),
    Need("Build causal-conv1d", _module("causal_conv1d"), ("mamba",)),
]


@cache
def _fault(need: Need) -> str | None:
    try:
        need.probe()
    except Exception as error:  # an extension built for another torch fails in many ways
        return first_line(error)
    return None


def missing() -> list[str]:
    return [f"{need.remedy} ({fault})." for need in _NEEDS if (fault := _fault(need))]


def real_peers(suite: str, peers: Mapping[str, Contender]) -> dict[str, Contender]:
    """A loop in Python is no peer, and nor is the second best where the best is missing."""
    if any(_fault(need) for need in _NEEDS if suite in need.suites):
        return {}
    return {name: peer for name, peer in peers.items() if peer.replayable}
