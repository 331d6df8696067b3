"""Making a project's own `csm_triton.py` work off the GPU.

Forks add names to that file and edit its scan orders, so it is loaded as usual. Only its two entry
points are replaced, only for tensors that they refuse, and only if they are still VMamba's.
"""

import inspect
import warnings
from collections.abc import Callable
from functools import wraps
from itertools import product
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from fastcrop.dropin.vmamba import cross_merge_fn, cross_scan_fn

FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    "cross_scan_fn": cross_scan_fn,
    "cross_merge_fn": cross_merge_fn,
}
# The file's own PyTorch version of each, and a shape that it takes.
_TWINS = {"cross_scan_fn": ("CrossScanF", (1, 2, 9, 17)), "cross_merge_fn": ("CrossMergeF", (1, 4, 2, 9, 17))}


def adapt(module: ModuleType, error: Exception | None) -> None:
    if _is_edited(module):
        if error:
            raise error
    elif error:  # as VMamba's has without Triton, after defining the twins
        message = f"{module.__file__} did not load ({error!r}); fastcrop supplies {' and '.join(FUNCTIONS)}"
        warnings.warn(message, RuntimeWarning, stacklevel=2)
        vars(module).update(FUNCTIONS)
    else:
        for name in FUNCTIONS.keys() & vars(module):
            setattr(module, name, _on_any_device(getattr(module, name), FUNCTIONS[name]))


def _on_any_device(own: Callable[..., Tensor], ours: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """A GPU keeps the project's Triton kernel, which makes one pass where PyTorch makes several."""
    first = next(iter(inspect.signature(ours).parameters))

    @wraps(own)
    def function(*args: Any, **kwargs: Any) -> Tensor:
        return (own if (args[0] if args else kwargs[first]).is_cuda else ours)(*args, **kwargs)

    return function


def _is_edited(module: ModuleType) -> bool:
    for (name, ours), scans in product(FUNCTIONS.items(), range(3)):
        if hasattr(module, name) and _defaults(getattr(module, name)) not in ({}, _defaults(ours)):
            return True
        twin, shape = _TWINS[name]
        if hasattr(module, twin):
            probe = torch.arange(torch.Size(shape).numel(), dtype=torch.float32, device="cpu").view(shape)
            arguments = probe, True, True, False, scans
            try:
                if not torch.equal(getattr(module, twin).apply(*arguments), ours(*arguments)):
                    return True
            except Exception:
                return True
    return False


def _defaults(function: Callable[..., Tensor]) -> dict[str, Any]:
    parameters = inspect.signature(function).parameters
    return {name: p.default for name, p in parameters.items() if p.default is not p.empty}
