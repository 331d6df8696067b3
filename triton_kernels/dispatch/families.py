"""Loading the tuned kernels."""

import importlib
import warnings
from functools import cache
from types import ModuleType

from fastcrop.triton_kernels.selective_scan.arguments import TUNED_STATES


def tuned_family(states: int) -> ModuleType | None:
    """The package, with `plan_scan` and `plan_ss2d`, that is tuned for so many states."""
    return _load("one_state" if states == 1 else "many_states") if states in TUNED_STATES else None


@cache
def _load(name: str) -> ModuleType | None:
    try:
        return importlib.import_module(f"fastcrop.triton_kernels.tuned.{name}")
    except Exception as error:  # Gluon is experimental, and a later Triton may change it
        message = f"fastcrop is using its portable kernels, because the tuned ones did not load: {error}"
        warnings.warn(message, RuntimeWarning, stacklevel=2)
        return None
