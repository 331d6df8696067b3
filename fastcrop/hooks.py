"""Introducing the operators to PyTorch's FLOP counter and ONNX exporters, once something imports them.

Importing those tools here would bring Triton and ONNX, and seconds of delay, into every process.
"""

import sys
import warnings
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

import torch

from fastcrop.flops import FORMULAS


def _count_flops(flop_counter: ModuleType) -> None:
    for name, formula in FORMULAS.items():
        flop_counter.register_flop_formula(getattr(torch.ops.fastcrop, name))(formula)


def _translate_to_onnx(_: ModuleType) -> None:
    from torch.onnx._internal.exporter._torchlib._torchlib_registry import onnx_impl

    from fastcrop.onnx import TRANSLATIONS

    for operator, translation in TRANSLATIONS.items():
        onnx_impl(operator, trace_only=True)(translation)


def _refuse_legacy_onnx(onnx: ModuleType) -> None:
    def refuse(*_: Any) -> None:
        raise RuntimeError("fastcrop's operators need torch.onnx.export(..., dynamo=True), the default")

    for name in FORMULAS:
        onnx.register_custom_op_symbolic(f"fastcrop::{name}", refuse, 9)


_PENDING: dict[str, Callable[[ModuleType], None]] = {
    "torch.utils.flop_counter": _count_flops,
    "torch.onnx._internal.exporter._torchlib.ops": _translate_to_onnx,  # the first export imports it
    "torch.onnx": _refuse_legacy_onnx,
}


def install() -> None:
    for name in _PENDING.keys() & sys.modules.keys():
        _introduce(sys.modules[name])
    sys.meta_path.insert(0, _Watcher())


def _introduce(module: ModuleType) -> None:
    try:
        _PENDING.pop(module.__name__)(module)
    except Exception as error:  # a change in PyTorch must not break somebody else's import
        warnings.warn(f"fastcrop could not register with {module.__name__}: {error!r}", stacklevel=2)


class _Watcher:
    """Leaves finding and loading to the other finders, and acts when a pending module has run."""

    def find_spec(self, name: str, *location: Any) -> ModuleSpec | None:
        if name not in _PENDING:
            return None
        others = (finder for finder in sys.meta_path if finder is not self and hasattr(finder, "find_spec"))
        spec = next(filter(None, (finder.find_spec(name, *location) for finder in others)), None)
        if spec is not None:
            spec.loader = _Loader(spec.loader)  # type: ignore[assignment]
        return spec


class _Loader:
    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        self._loader.exec_module(module)
        _introduce(module)
