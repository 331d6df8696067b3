"""Introducing the operators to PyTorch's FLOP counter and ONNX exporters, in processes that use them.

Importing those tools here would bring Triton and ONNX, and seconds of delay, into every process. Instead,
each call that goes through the dispatcher, as theirs do, looks whether one has been imported. By then the
tool may have copied its table, so the first introduction also goes to the instances that exist.
"""

import gc
import sys
import warnings
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

from fastcrop.flops import FORMULAS


def _instances(kind: type) -> list[Any]:
    kinds = kind, *kind.__subclasses__()
    return [referrer for referrer in gc.get_referrers(*kinds) if type(referrer) in kinds]


def _count_flops(flop_counter: ModuleType) -> None:
    counters = _instances(flop_counter.FlopCounterMode)
    for name, formula in FORMULAS.items():
        operator = getattr(torch.ops.fastcrop, name)
        if operator not in flop_counter.flop_registry:
            flop_counter.register_flop_formula(operator)(formula)
        for counter in counters:
            counter.flop_registry.setdefault(operator, flop_counter.flop_registry[operator])


def _translate_to_onnx(_: ModuleType) -> None:
    from torch.onnx._internal.exporter._registration import ONNXRegistry
    from torch.onnx._internal.exporter._torchlib._torchlib_registry import onnx_impl

    from fastcrop.onnx import TRANSLATIONS

    registries = _instances(ONNXRegistry)
    for operator, translation in TRANSLATIONS.items():
        function = onnx_impl(operator, trace_only=True)(translation)
        for registry in registries:
            if not registry.is_registered(operator):
                registry.register_op(operator, function)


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


def introduce_operators() -> None:
    for name in tuple(_PENDING):
        if name in sys.modules and (introduce := _PENDING.pop(name, None)):
            try:
                introduce(sys.modules[name])
            except Exception as error:  # a change in PyTorch must not break a call that does not use the tool
                warnings.warn(f"fastcrop could not register with {name}: {error!r}", stacklevel=2)
