"""A tuned kernel runs only once it has matched the reference on this GPU, with this Triton.

Triton 3.6 has compiled a custom layout into wrong sums without an error, so compiling proves nothing.
"""

import warnings
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastcrop import kernel_cache
from fastcrop.testing import TOLERANCE, relative_error
from fastcrop.triton_kernels.choice.device import build, gpu, is_capturing
from fastcrop.triton_kernels.choice.plans import forced_kernels, forget_plans

Results = Mapping[str, Tensor]

OLDEST_CAPABILITY = 80
CHECKED_DEVICES = {"cuda"}  # other tensors meet compiled kernels only in tools that count their work


class Decision(NamedTuple):
    tuned: bool
    reason: str
    failed: bool = False  # the self-check


_watchers: list[list[Decision]] = []


@contextmanager
def watching_decisions() -> Iterator[list[Decision]]:
    """Yields the list of what the families decide inside."""
    _watchers.append([])
    forget_plans()
    try:
        yield _watchers[-1]
    finally:
        _watchers.pop()


class Family:
    """Tuned kernels, which the portable ones can always replace.

    A variant is a named tuple of all that their compilation depends on, with a `dtype`.
    `trial(variant, device)` launches it on a small, awkward input, and returns its results and the
    reference's. It must not use autograd on the GPU, whose one thread may be waiting for the verdict.
    """

    def __init__(self, name: str, trial: Callable[[Any, torch.device], tuple[Results, Results]]) -> None:
        self.name, self.trial = name, trial
        self._faults: dict[str, str] = {}  # by key; empty for a variant that passed
        self._warned = False

    def runs(self, variant: Any, device: torch.device, worthwhile: bool = True) -> bool:
        """Whether to launch `variant`. Call it within a `planned` function."""
        decision = self._decide(variant, device, worthwhile)
        for decisions in _watchers:
            decisions.append(decision)
        return decision.tuned

    def _decide(self, variant: Any, device: torch.device, worthwhile: bool) -> Decision:
        forced = forced_kernels()
        if forced == "portable":
            return Decision(False, "FASTCROP_KERNELS=portable")
        if gpu().capability < OLDEST_CAPABILITY:
            return Decision(False, f"the tuned kernels need NVIDIA sm_{OLDEST_CAPABILITY} or later")
        if not (worthwhile or forced):
            return Decision(False, "they suit this size better")
        if device.type not in CHECKED_DEVICES:
            return Decision(True, f"{device.type} tensors are not checked")
        fault = self._fault(variant, device)
        if fault is None:
            return Decision(False, "the self-check cannot run while a CUDA graph is being captured")
        if fault and not self._warned:
            self._warned = True
            message = f"fastcrop is using its portable kernels for {self.name}: {fault}. {variant}"
            warnings.warn(message, RuntimeWarning, stacklevel=2)
        return Decision(not fault, fault or "they passed the self-check", failed=bool(fault))

    def _fault(self, variant: Any, device: torch.device) -> str | None:
        key = f"{self.name}, {variant}, {build()}"
        if key not in self._faults:
            fault = kernel_cache.read("verdicts", key)
            if not isinstance(fault, str):
                if is_capturing():  # reading a result would end the capture
                    return None
                # A new thread has none of the caller's autocast, grad mode, tracing or memory pool.
                with ThreadPoolExecutor(1) as thread:
                    fault = thread.submit(self._check, variant, device, key).result()
            self._faults[key] = fault
        return self._faults[key]

    def _check(self, variant: Any, device: torch.device, key: str) -> str:
        try:
            with torch.cuda.device(device if device.type == "cuda" else -1):
                fault = _difference(*self.trial(variant, device), variant.dtype)
        except (torch.OutOfMemoryError, MemoryError):
            raise
        except OSError as error:  # such as a full disk, which says nothing lasting about the kernels
            return f"the self-check could not run ({error})"
        except Exception as error:
            last_line = str(error).strip().rpartition("\n")[2]
            fault = f"the tuned ones did not compile or launch ({type(error).__name__}: {last_line})"
        with suppress(OSError):  # with a read-only cache, each process checks for itself
            kernel_cache.write("verdicts", key, fault)
        return fault


def _difference(actual: Results, expected: Results, dtype: torch.dtype) -> str:
    # The user may have let torch's fp32 products round to TF32, which is as exact as fp16.
    tolerance = max(TOLERANCE[dtype], TOLERANCE[torch.float16])
    for name, exact in expected.items():
        if not (error := relative_error(actual[name].cpu(), exact)) <= tolerance:
            return f"the tuned ones differ from the reference by {error:.1e} in {name}"
    return ""
