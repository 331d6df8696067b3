"""Run by Python at start-up under `fastcrop run`, which puts this folder on PYTHONPATH.

It calls `install` at the first import that needs it. Doing so here would import torch before the
script has set its environment variables, and into every helper process. Those may be other
Pythons, so this file keeps to old syntax.
"""

from __future__ import annotations

import importlib.util
import os
import sys
from importlib.machinery import ModuleSpec


class _InstallWhenNeeded:
    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        if not name.startswith(("selective_scan_cuda", "mamba_ssm")) and not name.endswith("csm_triton"):
            return None
        if importlib.util.find_spec("fastcrop") is None:
            return None
        sys.meta_path.remove(self)
        importlib.import_module("fastcrop.dropin").install()
        return importlib.util.find_spec(name)


def _run_the_sitecustomize_that_this_hides() -> None:
    sys.path[:] = [folder for folder in sys.path if folder != os.path.dirname(__file__)]
    this = sys.modules.pop("sitecustomize")
    try:
        if importlib.util.find_spec("sitecustomize"):
            importlib.import_module("sitecustomize")
    finally:
        sys.modules.setdefault("sitecustomize", this)


if __name__ == "sitecustomize":
    sys.meta_path.insert(0, _InstallWhenNeeded())
    _run_the_sitecustomize_that_this_hides()
