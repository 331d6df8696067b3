"""Run by Python at start-up under `fastcrop run`, which puts this folder on PYTHONPATH.

It calls `install` at the first import that needs it. Doing so here would import torch before the
script has set its environment variables, and into every helper process. Those may be other
Pythons, so this file keeps to old syntax.

The first Python of a run also prints the closing line, from what it and its descendants recorded.
"""

from __future__ import annotations

import atexit
import importlib.util
import os
import sys
from importlib.machinery import ModuleSpec

_RECORD_VARIABLE = "FASTCROP_RUN_RECORD"
_SERVED = "selective_scan", "mamba_ssm", "causal_conv1d", "csm_triton", "Dwconv", "modeling_mamba"


def is_served(name: str) -> bool:
    return name.rpartition(".")[2].startswith(_SERVED) and not name.startswith("fastcrop.")


class _InstallWhenNeeded:
    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        if not is_served(name) or importlib.util.find_spec("fastcrop") is None:
            return None
        sys.meta_path.remove(self)
        importlib.import_module("fastcrop.dropin").install()
        return importlib.util.find_spec(name)


def closing_line(records: list[str], failed: bool) -> str:
    served, ran, notes = (
        sorted({record.partition(" ")[2] for record in records if record.startswith(kind)})
        for kind in ("served", "ran", "note")
    )
    parts = [f"served {', '.join(served)}"] if served else []
    if ran:
        return "fastcrop " + "; ".join([*parts, *notes, f"ran {', '.join(ran)}"])
    if failed:
        reason = "the program failed before it reached a scan"
    elif served or notes:
        reason = "either no model ran, or it took a scan of its own, as some do without a GPU"
    else:
        reason = "the program imported nothing that fastcrop serves, so it has no scan or one of its own"
    return "; ".join([f"fastcrop was never called: {reason}", *(f"it {part}" for part in parts + notes)])


def _report_at_exit() -> None:
    import tempfile  # most processes have no need of it

    descriptor, path = tempfile.mkstemp(prefix="fastcrop-run-")
    os.close(descriptor)
    os.environ[_RECORD_VARIABLE] = path
    atexit.register(_report, path, os.getpid())


def _report(path: str, owner: int) -> None:
    if os.getpid() != owner or not os.path.exists(path):  # a fork; a cleaner of old temporary files
        return
    with open(path, encoding="utf-8") as file:
        records = file.read().splitlines()
    os.remove(path)
    print(closing_line(records, hasattr(sys, "last_value")), file=sys.stderr)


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
    if _RECORD_VARIABLE not in os.environ:
        _report_at_exit()
    _run_the_sitecustomize_that_this_hides()
