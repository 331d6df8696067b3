"""Backend choice, shared by every operator.

A backend is a module with `forward` and `backward`. The choice is made inside the registered
operator, on each call, so compiled and exported graphs follow their tensors too.
"""

import importlib
import os
import warnings
from collections.abc import Mapping
from functools import cache
from types import ModuleType
from typing import Any, Literal

import torch
from torch import Tensor

from fastcrop.ops.autocast import without_autocast

BACKENDS = ("triton", "cuda", "cpu", "reference")
_PREFERRED = {"cuda": ("triton", "cuda"), "cpu": ("cpu",)}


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
        self._failures: set[tuple[str, torch.device, torch.dtype, int]] = set()
        self._warned: set[str] = set()

    def candidates(self, device: torch.device, dtype: torch.dtype, backend: str | None = None) -> list[str]:
        """The backends that a call tries, in order."""
        if backend := requested_backend(backend):
            return [backend]
        preferred = () if dtype == torch.float64 else _PREFERRED.get(device.type, ())
        return [name for name in (*preferred, "reference") if name in self.modules]

    def in_use(self, device: torch.device, dtype: torch.dtype) -> str:
        """The first candidate that no call has had to fall back from."""
        *optional, last = self.candidates(device, dtype)
        return next((name for name in optional if name not in self._warned), last)

    def run(self, step: Literal["forward", "backward"], backend: str | None, lead: Tensor, *args: Any) -> Any:
        """Call `step(lead, *args)` on the backend that suits `lead`.

        A backend raises NotImplementedError for a call that it does not cover, and is tried again
        on the next. After any other failure it is left out for that device, dtype and last size.
        """
        *optional, last = self.candidates(lead.device, lead.dtype, backend)
        with without_autocast(lead.device):
            for name in optional:
                kind = name, lead.device, lead.dtype, lead.shape[-1]
                if kind in self._failures:
                    continue
                try:
                    return self._call(name, step, lead, *args)
                except (torch.OutOfMemoryError, MemoryError):
                    raise
                except Exception as error:
                    if not isinstance(error, NotImplementedError):
                        self._failures.add(kind)
                    self._warn_once(name, error)
            return self._call(last, step, lead, *args)

    def _call(self, name: str, step: str, lead: Tensor, *args: Any) -> Any:
        function = getattr(self._load(name, lead), step)
        if not lead.is_cuda:
            return function(lead, *args)
        with torch.cuda.device(lead.device):
            return function(lead, *args)

    def _load(self, name: str, lead: Tensor) -> ModuleType:
        if name not in self.modules:
            raise BackendError(f"{self.operator} has no {name!r} backend; it has {', '.join(self.modules)}")
        if reason := _unsuited(name, lead):
            raise BackendError(f"backend {name!r} {reason}")
        try:
            return _import(self.modules[name])
        except (ImportError, OSError) as error:
            raise BackendError(f"backend {name!r} did not load: {error}") from error

    def _warn_once(self, name: str, error: Exception) -> None:
        if name not in self._warned:
            self._warned.add(name)
            message = f"fastcrop.{self.operator} is falling back from {name!r} to a slower backend: {error}"
            warnings.warn(message, RuntimeWarning, stacklevel=2)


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
