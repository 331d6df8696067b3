"""Loading the tuned kernels."""

import importlib
import warnings
from functools import cache
from types import ModuleType


@cache
def tuned_family(name: str) -> ModuleType | None:
    """A module under tuned/. Gluon is experimental, so a later Triton may not even import it."""
    try:
        return importlib.import_module(f"fastcrop.triton_kernels.tuned.{name}")
    except Exception as error:
        message = f"fastcrop is using its portable kernels, because {name} did not load: {error}"
        warnings.warn(message, RuntimeWarning, stacklevel=2)
        return None
