"""What becomes of an extension that is installed. It may be a fork's, so it is compared with ours first."""

from collections.abc import Callable
from functools import partial
from types import ModuleType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from fastcrop.dropin.imports.report import announce, brief, record
from fastcrop.dropin.stand_ins import EXTENSIONS, Contents
from fastcrop.dropin.stand_ins.conv_extension import BACKWARD_FORMS, FORWARD_FORMS
from fastcrop.ops.autocast import without_autocast

_TOLERANCE = 1e-3
_BATCH, _DIM, _GROUPS, _STATES, _LENGTH = 2, 8, 2, 4, 72

Normal = Callable[..., Tensor]


def adapt(module: ModuleType, error: Exception | None) -> None:
    """The module keeps any other names that it has."""
    name, ours = module.__name__, EXTENSIONS[module.__name__]
    if error is not None:
        vars(module).update(ours)
        announce(f"replaced the installed {name}, which does not import ({brief(error)})")
        return
    theirs = {function: vars(module)[function] for function in ours.keys() & vars(module)}
    chosen: Contents = {}

    def call(function: str, lead: Tensor, *args: Any) -> Any:
        if not chosen:  # not at import, which must leave CUDA uninitialised
            chosen.update(ours if _may_replace(name, theirs, lead.device) else theirs)
        return chosen[function](lead, *args)

    vars(module).update({function: partial(call, function) for function in theirs})
    record("served", name)


def _may_replace(name: str, theirs: Contents, device: torch.device) -> bool:
    if device.type != "cuda":
        device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    expected = _outcome(name, EXTENSIONS[name], device)
    try:
        pairs = zip(_outcome(name, theirs, device), expected, strict=True)
        same = all(a.shape == b.shape and (a - b).norm() <= _TOLERANCE * b.norm() for a, b in pairs)
    except Exception as error:
        if isinstance(error, RuntimeError) and "cuda" in str(error).lower().replace(name, ""):
            announce(f"replaced the installed {name} unchecked, since it cannot run here ({brief(error)})")
            return True
        announce(f"kept the installed {name}, which does not take the usual arguments ({brief(error)})")
        return False
    if same:
        announce(f"replaced the installed {name}, which gave the same results in a trial")
    else:
        announce(f"kept the installed {name}, whose results differ from the standard ones")
    return same


def _outcome(name: str, functions: Contents, device: torch.device) -> list[Tensor]:
    """The output and gradients on seeded inputs."""
    noise = torch.Generator().manual_seed(0)

    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, generator=noise, dtype=torch.float32, device="cpu").to(device)

    with torch.no_grad(), without_autocast(device):
        module = SimpleNamespace(**functions)
        return (
            _try_convolution(module, normal)
            if name == "causal_conv1d_cuda"
            else _try_scan(module, normal, name)
        )


def _try_scan(module: Any, normal: Normal, name: str) -> list[Tensor]:
    u, delta, z, dout = (2 * normal(_BATCH, _DIM, _LENGTH) for _ in range(4))
    B, C = (normal(_BATCH, _GROUPS, _STATES, _LENGTH) for _ in range(2))
    A, D, bias = -normal(_DIM, _STATES).exp(), normal(_DIM), normal(_DIM)
    if name == "selective_scan_cuda":
        inputs = u, delta, A, B, C, D, z, bias
        out, x, gated = module.fwd(*inputs, True)
        return [out, gated, *module.bwd(*inputs, dout, x, out, None, True, False)]
    if name.endswith("_rh"):
        out, x = module.fwd(u, delta, A, B, None, bias, True, 1, True)
        grads = module.bwd(u, delta, A, B, None, bias, normal(*out.shape), x, True, 1)
        return [out, *grads[:4], grads[5]]
    out, x = module.fwd(u, delta, A, B, C, D, bias, True, 1, *[True] * name.endswith("_oflex"))
    return [out, *module.bwd(u, delta, A, B, C, D, bias, dout, x, True, 1)]


def _try_convolution(module: Any, normal: Normal) -> list[Tensor]:
    inputs = x, weight, bias = normal(_BATCH, _DIM, _LENGTH), normal(_DIM, 4), normal(_DIM)
    results = {"out": x, "dx": x, "dweight": weight, "dbias": bias}
    results = {name: torch.zeros_like(tensor) for name, tensor in results.items()}
    given = {"silu": True, "return_dinitial_states": False, "dout": normal(*x.shape), **results}
    for forward, backward in zip(FORWARD_FORMS, BACKWARD_FORMS, strict=True):
        try:
            out = module.causal_conv1d_fwd(*inputs, *map(given.get, forward.split()))
        except TypeError:  # another release's form
            continue
        grads = module.causal_conv1d_bwd(*inputs, *map(given.get, backward.split()))
        return list(results.values()) if out is None else [out, *grads[:3]]
    raise TypeError("causal_conv1d_fwd takes none of the known forms")
