"""Backend choice, shared by every operator.

A backend is a module with `forward` and `backward`. The choice is made inside the registered
operator, on each call, so compiled and exported graphs follow their tensors too.
"""

import importlib
import inspect
import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import cache, wraps
from types import ModuleType
from typing import Any, Literal

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from fastcrop.ops.autocast import device_type, is_autocast_enabled
from fastcrop.ops.checks import tensors_in
from fastcrop.ops.preferences import prefers_cuda

BACKENDS = ("triton", "cuda", "cpu", "reference")
_PREFERRED = {"cuda": ("triton", "cuda"), "cpu": ("cpu",)}
_CUDA_FIRST = ("cuda", "triton", "reference")
_LAST_RESORT = ("reference",)

# Each is told the names of an operator and a backend when that pair first runs.
first_use_listeners: list[Callable[[str, str], None]] = []


class BackendError(RuntimeError):
    """The backend that was asked for cannot run."""


def check_backend(backend: str | None, source: str = "backend") -> None:
    if backend is not None and backend not in BACKENDS:
        raise ValueError(f"{source} must be one of {', '.join(BACKENDS)}, got {backend!r}")


def requested_backend(backend: str | None = None) -> str | None:
    """The backend forced by the argument or, failing that, by the environment."""
    if backend is None:
        backend = os.environ.get("FASTCROP_BACKEND") or None
        check_backend(backend, "FASTCROP_BACKEND")
    return backend


class Backends:
    """One operator's backends, imported on first use."""

    def __init__(self, operator: str, **modules: str) -> None:
        self.operator = operator
        self.modules: Mapping[str, str] = modules
        self._preferred = {
            kind: [name for name in (*names, "reference") if name in modules]
            for kind, names in _PREFERRED.items()
        }
        self._failures: set[tuple[str, torch.device, torch.dtype, int]] = set()
        self._latest: dict[tuple[str, torch.dtype], str] = {}
        self._warned: set[str] = set()
        self._used: set[str] = set()
        self._visits_cpu = False

    def candidates(self, device: torch.device, dtype: torch.dtype, backend: str | None = None) -> list[str]:
        """The backends that a call tries, in order."""
        return list(self._candidates(self._place(device), dtype, backend, device.index))

    def in_use(self, device: torch.device, dtype: torch.dtype) -> str:
        """The backend that ran the latest such call or, before any, the one that would be tried first."""
        first, *fallbacks = self.candidates(device, dtype)
        return self._latest.get((self._place(device), dtype), first) if fallbacks else first

    def run(self, step: Literal["forward", "backward"], backend: str | None, lead: Tensor, *args: Any) -> Any:
        """Call `step(lead, *args)` on the backend that suits `lead`, on its device and without autocast.

        A backend raises NotImplementedError for a call that it does not cover, and is tried again
        on the next. After any other failure it is left out for that device, dtype and last size.
        """
        kind = device_type(lead)
        if kind == "cuda" and lead.get_device() != torch.cuda.current_device():
            with torch.cuda.device(lead.device):
                return self.run(step, backend, lead, *args)
        if is_autocast_enabled(kind):
            with torch.autocast(kind, enabled=False):
                return self.run(step, backend, lead, *args)

        names = self._candidates(kind, lead.dtype, backend, lead.get_device())
        for name in names[:-1]:
            if self._failures and (name, lead.device, lead.dtype, lead.shape[-1]) in self._failures:
                continue
            self._latest[kind, lead.dtype] = name
            try:
                return self._call(name, step, lead, args)
            except (torch.OutOfMemoryError, MemoryError):
                raise
            except Exception as error:
                if not isinstance(error, NotImplementedError):
                    self._failures.add((name, lead.device, lead.dtype, lead.shape[-1]))
                self._warn_once(name, f"is falling back from {name!r} to a slower backend: {error}")
        if len(names) > 1:
            self._latest[kind, lead.dtype] = names[-1]
        return self._call(names[-1], step, lead, args)

    def through_cpu(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Let an operator that has an argument `backend` serve MPS and other devices from the CPU.

        It suits the scans: their reference is a Python loop, which costs far more than the copies.
        """
        self._visits_cpu = True
        backend_index = list(inspect.signature(function).parameters).index("backend")

        @wraps(function)
        def on_any_device(*args: Any) -> Any:
            lead = args[0][0] if isinstance(args[0], list) else args[0]
            if (
                lead.is_cuda
                or lead.is_cpu
                or self._candidates("cpu", lead.dtype, args[backend_index])[0] != "cpu"
                or any(tensor.device != lead.device for tensor in tensors_in(args))  # for it to refuse
            ):
                return function(*args)
            kind = lead.device.type
            self._warn_once(
                kind, f"has no {kind} kernels, so it copies its tensors to the CPU and runs there"
            )
            outputs = function(*tree_map_only(Tensor, Tensor.cpu, args))
            return tree_map_only(Tensor, lambda tensor: tensor.to(lead.device), outputs)

        return on_any_device

    def _place(self, device: torch.device) -> str:
        return "cpu" if self._visits_cpu and device.type != "cuda" else device.type

    def _candidates(
        self, kind: str, dtype: torch.dtype, backend: str | None, index: int | None = None
    ) -> Sequence[str]:
        if backend := requested_backend(backend):
            return (backend,)
        if dtype == torch.float64:
            return _LAST_RESORT
        if kind == "cuda" and prefers_cuda(self.operator, index, dtype):
            return _CUDA_FIRST
        return self._preferred.get(kind, _LAST_RESORT)

    def _call(self, name: str, step: str, lead: Tensor, args: Sequence[Any]) -> Any:
        result = getattr(self._load(name, lead), step)(lead, *args)
        if name not in self._used:
            self._used.add(name)
            for listener in first_use_listeners:
                listener(self.operator, name)
        return result

    def _load(self, name: str, lead: Tensor) -> ModuleType:
        if name not in self.modules:
            raise BackendError(f"{self.operator} has no {name!r} backend; it has {', '.join(self.modules)}")
        if reason := _unsuited(name, lead):
            raise BackendError(f"backend {name!r} {reason}")
        try:
            return _import(self.modules[name])
        except (ImportError, OSError) as error:
            raise BackendError(f"backend {name!r} did not load: {error}") from error

    def _warn_once(self, subject: str, message: str) -> None:
        if subject not in self._warned:
            self._warned.add(subject)
            warnings.warn(f"fastcrop.{self.operator} {message}", RuntimeWarning, stacklevel=2)


_import = cache(importlib.import_module)


def _unsuited(name: str, lead: Tensor) -> str | None:
    if name == "reference":
        return None
    if lead.dtype == torch.float64:
        return "does not compute in float64; use backend='reference'"
    if name == "cpu":
        return None if lead.is_cpu else f"takes CPU tensors, got {lead.device}"
    if lead.is_cuda or (name == "triton" and os.environ.get("TRITON_INTERPRET") == "1"):
        return None
    hint = " (or CPU tensors under TRITON_INTERPRET=1)" if name == "triton" else ""
    return f"takes GPU tensors{hint}, got {lead.device}"
