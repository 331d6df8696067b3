"""`install`, and the choice that it makes for each import."""

import inspect
import sys
import traceback
import warnings
from collections.abc import Sequence
from functools import partial
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path

from fastcrop.dropin.imports import cross_scan, extensions, mamba_files, transformers_mamba
from fastcrop.dropin.imports.carried import carried_copy
from fastcrop.dropin.imports.loaders import adapted, supplied
from fastcrop.dropin.stand_ins import EXTENSIONS, MODULES

_PACKAGES = {name.rpartition(".")[0] for name in MODULES}


def install() -> None:
    """Serve mamba_ssm, causal_conv1d and their extensions in this process. Call it before importing a model.

    A package that is installed, or that the project carries, runs its own Python on fastcrop's kernels.
    A second call does nothing.
    """
    if is_installed():
        return
    sys.meta_path.insert(0, _FINDER)
    for name in EXTENSIONS.keys() & sys.modules.keys():
        if (imported := sys.modules[name]) is None:
            del sys.modules[name]
        else:
            extensions.adapt(imported, None)
    if interface := sys.modules.get("mamba_ssm.ops.selective_scan_interface"):
        vars(interface)["selective_scan_cuda"] = __import__("selective_scan_cuda")  # None, if it was missing
    if modeling := sys.modules.get(transformers_mamba.MODULE):
        transformers_mamba.adapt(modeling, None)
    # Under `fastcrop run`, one of these files' own imports is what brings us here.
    running = {frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(inspect.currentframe())}
    choosers = {name for name in list(sys.modules) if name.rpartition(".")[2] in ("csm_triton", "csms6s")}
    if early := sorted(choosers - running):
        warnings.warn(
            f"fastcrop.dropin.install() came after the import of {', '.join(early)}, so that model may "
            "not use fastcrop. Call it first, or start the script with `fastcrop run`.",
            RuntimeWarning,
            stacklevel=2,
        )


def is_installed() -> bool:
    return _FINDER in sys.meta_path


def installed_copy(name: str, path: Sequence[str] | None = None) -> ModuleSpec | None:
    """What `name` would import without `install`."""
    specs = (finder.find_spec(name, path) for finder in list(sys.meta_path) if finder is not _FINDER)
    spec = next(filter(None, specs), None)
    if (
        spec is not None and spec.origin is None
    ):  # a bare folder: a package, unless it is one's unbuilt checkout
        folders = spec.submodule_search_locations or ()
        return None if any(Path(folder, "setup.py").exists() for folder in folders) else spec
    return spec


class _Finder(MetaPathFinder):
    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        if name in EXTENSIONS:
            return adapted(installed_copy(name), extensions.adapt) or supplied(name, EXTENSIONS[name])
        if name == transformers_mamba.MODULE:
            return adapted(installed_copy(name, path), transformers_mamba.adapt)
        if name.rpartition(".")[2] == "csm_triton":
            return adapted(_own_csm_triton(name, path), cross_scan.adapt) or supplied(
                name, cross_scan.FUNCTIONS
            )
        own = None
        # Some projects import their fork through another package, as in `mamba.mamba_ssm.utils.hf`.
        if file := next((file for file in mamba_files.ADAPTERS if f".{name}".endswith(f".{file}")), None):
            own = adapted(installed_copy(name, path), partial(mamba_files.ADAPTERS[file], MODULES[file]))
        if own or name not in MODULES:
            return own
        own = installed_copy(name, path) or (carried_copy(name, _importers()) if path is None else None)
        return own or supplied(name, MODULES[name], name in _PACKAGES)


_FINDER = _Finder()


def _importers() -> list[Path]:
    """The folders of the files whose code led to this import, latest first."""
    files = (Path(frame.f_code.co_filename) for frame, _ in traceback.walk_stack(inspect.currentframe()))
    return [file.parent for file in files if file.is_absolute()]


def _own_csm_triton(name: str, path: Sequence[str] | None) -> ModuleSpec | None:
    # Models try the relative and the top-level import in either order. Answering the first with
    # ours would hide the file, perhaps an edited one, that the second was to find.
    return installed_copy(name, path) or PathFinder.find_spec(name, [*map(str, _importers()), *sys.path])
