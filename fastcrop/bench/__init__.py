"""Benchmarks beside the peers.

A suite is a module with a `TITLE` and a `cases(settings)` generator, of either `Case`s or `Job`s.
"""

from importlib import import_module
from types import ModuleType

# Module names, because every command imports this package, and the suites bring Triton and the models.
SUITES = {
    "ss2d": "ss2d",
    "scan": "selective_scan",
    "mamba": "mamba",
    "attention": "attention",
    "backbone": "backbone",
    "crop": "crop",
    "training": "training",
    "sampnet": "sampnet",
}


def load_suite(name: str) -> ModuleType:
    return import_module(f"{__name__}.suites.{SUITES[name]}")
