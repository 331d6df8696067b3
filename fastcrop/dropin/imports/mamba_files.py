"""The files of mamba_ssm, or of a fork, that need a GPU or an old transformers. All else runs as it is."""

import ast
import hashlib
from collections.abc import Callable
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

from torch import Tensor

from fastcrop.dropin.imports.report import announce
from fastcrop.dropin.stand_ins import MODULES, Contents

_NORM_ARITHMETIC = {
    "_layer_norm_fwd_1pass_kernel",
    "_layer_norm_fwd",
    "_layer_norm_bwd_kernel",
    "_layer_norm_bwd",
    "LayerNormFn",
}
# `fingerprint` of each released file, and the stand-in that has its arguments.
STOCK_NORMS = {
    "68348217af302f0c": "mamba_ssm.ops.triton.layernorm",  # 1.0.0 to 1.1.1
    "6ab9012ba8bfeed8": "mamba_ssm.ops.triton.layernorm",  # 1.1.2 to 1.2.2
    "75378fd93af05139": "mamba_ssm.ops.triton.layer_norm",  # 2.0.0 to 2.3.2
}


def fingerprint(source: str) -> str:
    """Of the norm's kernels, launchers and autograd function, without comments, layout or tuning."""
    definitions = (
        node for node in ast.parse(source).body if isinstance(node, (ast.FunctionDef, ast.ClassDef))
    )
    parts = [node for node in definitions if node.name in _NORM_ARITHMETIC]
    for part in parts:
        part.decorator_list = []
    return hashlib.sha256("".join(map(ast.unparse, parts)).encode()).hexdigest()[:16]


def _norms(_: Contents, module: ModuleType, error: Exception | None) -> None:
    """Its kernels cannot be tried without a GPU, so they are replaced only if their source is a release's."""
    source = Path(str(module.__file__))
    stock = STOCK_NORMS.get(fingerprint(source.read_text(encoding="utf-8")))
    if stock and isinstance(error, ImportError):  # no Triton
        vars(module).update(MODULES[stock])
    elif error:
        raise error
    elif stock:  # the file's own functions and classes call this
        vars(module)["LayerNormFn"] = SimpleNamespace(apply=MODULES[stock]["layer_norm_fn"])
    else:
        announce(f"kept the norms in {source}, which differ from mamba_ssm's")


def _state_update(_: Contents, module: ModuleType, error: Exception | None) -> None:
    """Off the GPU, the file's own PyTorch version takes the place of its kernel."""
    if error:
        raise error
    kernel, plain = (getattr(module, f"selective_state_update{suffix}", None) for suffix in ("", "_ref"))
    if kernel and plain:

        def selective_state_update(state: Tensor, *args: Any, **kwargs: Any) -> Tensor:
            return (kernel if state.is_cuda else plain)(state, *args, **kwargs)

        vars(module)["selective_state_update"] = selective_state_update


def _text_helpers(stand_in: Contents, module: ModuleType, error: Exception | None) -> None:
    """Every import of the package imports these, and they want names that transformers has since removed."""
    if isinstance(error, ImportError):
        vars(module).update(stand_in | vars(module))
    elif error:
        raise error


ADAPTERS: dict[str, Callable[[Contents, ModuleType, Exception | None], None]] = {
    "mamba_ssm.ops.triton.layernorm": _norms,
    "mamba_ssm.ops.triton.layer_norm": _norms,
    "mamba_ssm.ops.triton.selective_state_update": _state_update,
    "mamba_ssm.utils.generation": _text_helpers,
    "mamba_ssm.utils.hf": _text_helpers,
}
