"""The two ways to make a module: from a table of names, or by loading the project's own and amending it."""

from collections.abc import Callable, Mapping
from importlib.abc import Loader
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from fastcrop.dropin.imports.report import record

ORIGIN = "fastcrop.dropin"
# Takes a module that has just run, and the error that stopped it, if any. Raises that if it cannot mend it.
Adapter = Callable[[ModuleType, Exception | None], None]


def supplied(name: str, contents: Mapping[str, Any], is_package: bool = False) -> ModuleSpec:
    return ModuleSpec(name, _Supply(contents), origin=ORIGIN, is_package=is_package)


def adapted(spec: ModuleSpec | None, adapt: Adapter) -> ModuleSpec | None:
    if spec is not None:
        spec.loader = _Adapt(spec.loader, adapt)
    return spec


class _Supply(Loader):
    def __init__(self, contents: Mapping[str, Any]) -> None:
        self.contents = contents

    def exec_module(self, module: ModuleType) -> None:
        vars(module).update(self.contents)
        if "." not in module.__name__:
            record("served", module.__name__)


class _Adapt(Loader):
    def __init__(self, loader: Any, adapt: Adapter) -> None:
        self.loader, self.adapt = loader, adapt
        self.error: Exception | None = None

    def create_module(self, spec: ModuleSpec) -> ModuleType | None:
        try:
            return self.loader.create_module(spec)
        except ImportError as error:  # where a compiled module fails
            self.error = error
            return None

    def exec_module(self, module: ModuleType) -> None:
        # Triton and tracebacks ask the loader for the module's source.
        module.__loader__ = module.__spec__.loader = self.loader  # type: ignore[union-attr]
        if self.error is None:
            try:
                self.loader.exec_module(module)
            except Exception as error:
                self.error = error
        self.adapt(module, self.error)
