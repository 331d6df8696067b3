"""Launching a kernel without the work that `kernel[grid](...)` repeats on every call."""

from collections.abc import Callable
from functools import cache
from typing import Any

from triton import knobs
from triton._C.libtriton import native_specialize_impl as specialize
from triton.compiler import make_backend
from triton.runtime import driver

from fastcrop.triton_kernels.common import INTERPRETED


class Launch:
    """A kernel with its grid and the arguments that follow from shapes, to be kept and called many times.

    Calling it with the remaining arguments, by keyword, is `kernel[grid](**fixed, **varying)`. They may
    be anything but constexpr parameters. Triton itself makes the first launch of each specialisation.
    """

    def __init__(self, kernel: Any, grid: tuple[int, ...], **fixed: Any) -> None:
        self.kernel, self.grid, self.fixed = kernel, (*grid, 1, 1)[:3], fixed
        self._repeats: dict[tuple[Any, ...], Callable[[int, dict[str, Any]], None]] = {}

    def __call__(self, **varying: Any) -> None:
        if INTERPRETED.value or _is_profiled():
            self.kernel[self.grid](**self.fixed, **varying)
            return
        gpu = driver.active
        device = gpu.get_current_device()
        key = device, *varying, specialize(_compiler(device), tuple(varying.values()), False, True, True)
        if repeat := self._repeats.get(key):
            repeat(gpu.get_current_stream(device), varying)
        elif compiled := self.kernel[self.grid](**self.fixed, **varying):
            self._repeats[key] = self._repeater(compiled, list(varying))

    def _repeater(self, compiled: Any, names: list[str]) -> Callable[[int, dict[str, Any]], None]:
        parameters, grid, run = self.kernel.params, self.grid, compiled.run
        if not {p.name for p in parameters if not p.is_constexpr}.issuperset(names):
            raise TypeError(f"{self.kernel} takes its constexpr parameters and options as fixed, got {names}")
        in_order = {p.name: self.fixed.get(p.name, p.default) for p in parameters}

        def repeat(stream: int, varying: dict[str, Any]) -> None:
            arguments = (in_order | varying).values()
            run(*grid, stream, compiled.function, compiled.packed_metadata, None, None, None, *arguments)

        return repeat


@cache
def _compiler(device: int) -> Any:
    return make_backend(driver.active.get_current_target())


def _is_profiled() -> bool:
    """Triton's profiler listens through a chain of hooks, which a program may replace by a function."""
    hook = knobs.runtime.launch_enter_hook
    return bool(getattr(hook, "calls", hook))
