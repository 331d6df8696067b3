"""`install`: answering other projects' imports."""

import sys
import traceback
import warnings
from collections.abc import Mapping, Sequence
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from os.path import dirname, isabs
from types import ModuleType
from typing import Any

from fastcrop.dropin import own_cross_scan
from fastcrop.dropin.extensions import EXTENSIONS
from fastcrop.dropin.mamba_ssm import selective_scan_fn, selective_scan_ref

_ORIGIN = "fastcrop.dropin"
_INTERFACE = "mamba_ssm.ops.selective_scan_interface"
_MAMBA_SSM: dict[str, dict[str, Any]] = {
    "mamba_ssm": {"selective_scan_fn": selective_scan_fn},
    "mamba_ssm.ops": {},
    _INTERFACE: {"selective_scan_fn": selective_scan_fn, "selective_scan_ref": selective_scan_ref},
}


def install() -> None:
    """Serve the scan's extension modules from fastcrop, in this process. Call it before importing a model.

    `selective_scan_cuda`, `selective_scan_cuda_core` and `selective_scan_cuda_oflex` become ours, even
    if they are installed. `csm_triton` gets functions that take CPU tensors. Where mamba_ssm is not
    installed, its `ops.selective_scan_interface` is ours too. A second call does nothing.
    """
    if _FINDER in sys.meta_path:
        return
    sys.meta_path.insert(0, _FINDER)
    for name in EXTENSIONS.keys() & sys.modules.keys():
        if (imported := sys.modules.pop(name)) is not None:
            vars(imported).update(EXTENSIONS[name])  # for those who hold it already
    if interface := sys.modules.get(_INTERFACE):  # it holds None if the extension was missing
        vars(interface)["selective_scan_cuda"] = __import__("selective_scan_cuda")
    if early := [name for name in list(sys.modules) if name.rpartition(".")[2] in ("csm_triton", "csms6s")]:
        warnings.warn(
            f"fastcrop.dropin.install() came after the import of {', '.join(early)}, so that model may "
            "not use fastcrop. Call it first, or start the script with `fastcrop run`.",
            RuntimeWarning,
            stacklevel=2,
        )


def installed_copy(name: str, path: Sequence[str] | None = None) -> ModuleSpec | None:
    """What `name` would import without `install`."""
    specs = (finder.find_spec(name, path) for finder in list(sys.meta_path) if finder is not _FINDER)
    return next(filter(None, specs), None)


class _Supply(Loader):
    def __init__(self, contents: Mapping[str, Any]) -> None:
        self.contents = contents

    def exec_module(self, module: ModuleType) -> None:
        vars(module).update(self.contents)


class _Finder(MetaPathFinder):
    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        if name in EXTENSIONS:
            return _supplied(name, EXTENSIONS[name])
        if name in _MAMBA_SSM:
            return installed_copy(name, path) or _supplied(name, _MAMBA_SSM[name], name != _INTERFACE)
        if name.rpartition(".")[2] == "csm_triton":
            return _own_csm_triton(name, path) or _supplied(name, own_cross_scan.FUNCTIONS)
        return None


_FINDER = _Finder()


def _supplied(name: str, contents: Mapping[str, Any], is_package: bool = False) -> ModuleSpec:
    return ModuleSpec(name, _Supply(contents), origin=_ORIGIN, is_package=is_package)


def _own_csm_triton(name: str, path: Sequence[str] | None) -> ModuleSpec | None:
    # Models try the relative and the top-level import in either order. Answering the first with
    # ours would hide the file, perhaps an edited one, that the second was to find.
    importers = [dirname(frame.filename) for frame in traceback.extract_stack() if isabs(frame.filename)]
    spec = installed_copy(name, path) or PathFinder.find_spec(name, [*reversed(importers), *sys.path])
    if spec is not None and type(spec.loader) is SourceFileLoader:
        spec.loader = own_cross_scan.AdaptingLoader(name, spec.loader.path)
    return spec
