"""Finding the fused form that computes what a layer computes, by running both on a copy of it."""

import copy
import inspect
import random
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from fastcrop.dropin.fused_layer import (
    OPTIONAL,
    PROJECTIONS,
    REQUIRED,
    Form,
    Fused,
    bypassed_behaviour,
    fuse,
    projection_names,
)
from fastcrop.dropin.imports.finder import is_installed
from fastcrop.dropin.imports.report import brief
from fastcrop.ops.autocast import without_autocast

TOLERANCE = 1e-4
# Batch, height, width and magnitude. The second map is larger than the windows of windowed scans.
_PROBES = (2, 4, 5, 1.0), (1, 17, 10, 3.0)
_MISSING_KERNEL = re.compile("selective_scan|cuda|triton|driver", re.IGNORECASE)


class NotEquivalent(Exception):
    """Its message says why, to the user."""


class _Trial(NamedTuple):
    x: Tensor
    training: bool


class _Outcome(NamedTuple):
    output: Tensor
    gradients: dict[str, Tensor]
    random_state: list[Any]  # afterwards: a random choice may happen to change nothing in one trial


def equivalent_form(layer: nn.Module) -> Form:
    """Raises NotEquivalent if there is none. `layer` and the random generators are left as they were."""
    _check_parts(layer)
    device = next(layer.parameters()).device
    with torch.inference_mode(False), torch.enable_grad(), without_autocast(device), _without_tf32():
        noise = torch.Generator().manual_seed(0)
        probe = _perturbed_copy(layer, noise)
        channel_first, expected = _run_original(probe, noise)
        contiguous = any(outcome.output.is_contiguous() for _, outcome in expected)
        misses = []
        for norm_first, gate in product((False, True), ("act", None, "silu", "linear")):
            form = Form(channel_first, norm_first, gate, contiguous)  # type: ignore[arg-type]
            if miss := _try(probe, form, expected):
                misses.append(miss)
                continue
            # Projects write their own LayerNorm for channels-first maps, so its class says little.
            faster = form._replace(layer_norm=True)
            may_be_faster = isinstance(getattr(probe, "out_norm", None), nn.LayerNorm)
            return faster if may_be_faster and not _try(probe, faster, expected) else form
    raise NotEquivalent(min(misses, key=lambda miss: miss[0])[1])


def _try(probe: nn.Module, form: Form, expected: list[tuple[_Trial, _Outcome]]) -> tuple[float, str] | None:
    fuse(probe, form)
    try:
        return next(filter(None, (_difference(probe, *pair) for pair in expected)), None)
    except Exception as error:  # most forms do not fit the layer's shapes
        return float("inf"), f"the fused form does not run on its parts ({brief(error)})"


def _check_parts(layer: nn.Module) -> None:
    required = *projection_names(layer), *REQUIRED
    if missing := [name for name in required if getattr(layer, name, None) is None]:
        raise NotEquivalent(f"it has no {', '.join(missing)}")
    projection = getattr(layer, projection_names(layer)[0])
    if isinstance(projection, Tensor) and projection.dim() == 3 and len(projection) != 4:
        raise NotEquivalent(f"its number of scan directions is {len(projection)}, not 4")
    if bypassed := bypassed_behaviour(layer):
        raise NotEquivalent(f"{bypassed}, which the fused form would skip")
    _, *others = inspect.signature(layer.forward).parameters.values()
    if needed := [p.name for p in others if p.default is p.empty and p.kind is p.POSITIONAL_OR_KEYWORD]:
        raise NotEquivalent(f"its forward needs more than the map: {', '.join(needed)}")
    owners = {name.partition(".")[0] for name, _ in (*layer.named_parameters(), *layer.named_buffers())}
    if extra := sorted(owners - {*required, *OPTIONAL}):
        raise NotEquivalent(f"the fused form would not use its {', '.join(extra)}")
    if any(parameter.is_meta for parameter in layer.parameters()):
        raise NotEquivalent("it is on the meta device, where nothing can be compared")


def _perturbed_copy(layer: nn.Module, noise: torch.Generator) -> nn.Module:
    """Initial values hide differences: biases are zero, and the directions start alike."""
    try:
        probe = copy.deepcopy(layer).float().requires_grad_()
    except Exception as error:
        raise NotEquivalent(f"it cannot be copied for a trial ({brief(error)})") from error
    if isinstance(probe, Fused):
        probe.fused_form = None
    for name, parameter in probe.named_parameters():
        if name in PROJECTIONS:
            scale = parameter.shape[-1] ** -0.5
        elif name in REQUIRED or parameter.dim() < 2:
            scale = 2.0 if name == "dt_projs_bias" else 0.5
        else:
            scale = parameter[0].numel() ** -0.5
        parameter.data.add_(_normal(parameter.shape, noise, parameter.device), alpha=scale)
    for module in probe.modules():
        if isinstance(module, nn.Dropout):  # its mask is drawn in memory order
            module.register_forward_pre_hook(lambda _, inputs: inputs[0].contiguous())
    return probe


def _run_original(probe: nn.Module, noise: torch.Generator) -> tuple[bool, list[tuple[_Trial, _Outcome]]]:
    """Whether the layer takes channels first, and what it does in each trial."""
    before, errors = dict(vars(probe)), []
    weight = next((w for n, w in probe.named_parameters() if n.startswith("in_proj.") and w.dim() > 1), None)
    if weight is None:
        raise NotEquivalent("its in_proj has no weight that gives the width of its input")
    width, likely = weight.shape[1], bool(getattr(probe, "channel_first", weight.dim() == 4))
    for channel_first in likely, not likely:
        trials = []
        for (batch, *size, magnitude), training in product(_PROBES, (False, True)):
            shape = (batch, width, *size) if channel_first else (batch, *size, width)
            trials.append(_Trial(magnitude * _normal(shape, noise, weight.device), training))
        try:
            expected = [(trial, _run(probe, trial)) for trial in trials]
        except Exception as error:
            errors.append(error)
            continue
        for name, value in vars(probe).items():
            if name != "training" and value is not before.get(name) and not callable(value):
                raise NotEquivalent(f"its forward sets {name}, which the fused form would not")
        return channel_first, expected
    reason = f"its own forward fails on a small map ({brief(errors[0])})"
    if _MISSING_KERNEL.search(reason) and not is_installed():
        reason += "; call fastcrop.dropin.install() before importing the model"
    raise NotEquivalent(reason)


def _run(probe: nn.Module, trial: _Trial) -> _Outcome:
    leaves = {"the input": trial.x.clone().requires_grad_(), **dict(probe.named_parameters())}
    device = trial.x.device
    with _leaving_no_trace(probe, device):
        output = probe.train(trial.training).forward(leaves["the input"])
        random_state = _random_state(device)
        weights = _normal(output.shape, torch.Generator().manual_seed(1), device)
        grads = torch.autograd.grad(output, list(leaves.values()), weights, materialize_grads=True)
    return _Outcome(output.detach(), dict(zip(leaves, grads, strict=True)), random_state)


def _difference(probe: nn.Module, trial: _Trial, expected: _Outcome) -> tuple[float, str] | None:
    """The first difference, if any: how far the output is off, and a description."""
    actual, mode = _run(probe, trial), "training" if trial.training else "evaluation"
    if actual.output.shape != expected.output.shape:
        return float("inf"), "its output has another shape than the fused form's"
    errors = {"its output": _error(actual.output, expected.output, 0.0)}
    # A gradient that is zero in exact arithmetic, such as a bias's before a batch norm, is all rounding.
    floor = 0.01 * max(float(grad.norm()) for grad in expected.gradients.values())
    for name, grad in expected.gradients.items():
        errors[f"the gradient of {name}"] = _error(actual.gradients[name], grad, floor)
    for what, error in errors.items():
        if not error <= TOLERANCE:
            return errors["its output"], f"{what} differs from the fused form's by {error:.1e} in {mode} mode"
    if actual.random_state != expected.random_state:
        return 0.0, f"it draws random numbers in {mode} mode that the fused form would not"
    return None


def _error(actual: Tensor, expected: Tensor, floor: float) -> float:
    return float((actual - expected).norm() / expected.norm().clamp(min=floor))


def _normal(shape: tuple[int, ...], noise: torch.Generator, device: torch.device) -> Tensor:
    return torch.randn(shape, generator=noise, dtype=torch.float32, device="cpu").to(device)


def _random_state(device: torch.device) -> list[Any]:
    states = [torch.get_rng_state()]
    if device.type != "cpu":
        states.append(torch.get_device_module(device).get_rng_state(device))
    _, keys, *position = np.random.get_state()
    return [random.getstate(), list(keys), position, *(state.numpy().tobytes() for state in states)]


@contextmanager
def _leaving_no_trace(probe: nn.Module, device: torch.device) -> Iterator[None]:
    """Every run starts from the same buffers, and draws the same random numbers."""
    on_cpu = device.type == "cpu"
    with ExitStack() as restore:
        for buffer in probe.buffers():
            restore.callback(buffer.copy_, buffer.clone())
        restore.callback(random.setstate, random.getstate())
        restore.callback(np.random.set_state, np.random.get_state())
        with torch.random.fork_rng([] if on_cpu else [device], device_type="cuda" if on_cpu else device.type):
            yield


@contextmanager
def _without_tf32() -> Iterator[None]:
    """Its rounding, which differs between a convolution and a matrix product, exceeds the tolerance."""
    backends: Any = torch.backends
    with ExitStack() as restore:
        for setting in (
            backends.cuda.matmul,
            backends.cudnn.conv,
            backends.mkldnn.matmul,
            backends.mkldnn.conv,
        ):
            if setting.fp32_precision not in ("none", "ieee"):
                restore.callback(setattr, setting, "fp32_precision", setting.fp32_precision)
                setting.fp32_precision = "ieee"
        yield
