"""Another project's SS2D layer, running its own submodules around the fused core.

Pickled models name this module's `_blank` and `Form`, so those stay where they are.
"""

from functools import cache
from typing import Any, Literal, NamedTuple, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastcrop.dropin.imports.report import announce
from fastcrop.nn.fusion import is_plain, is_plain_depthwise, normalise_in_float32, scan_and_norm
from fastcrop.ops.convolution import depthwise_conv2d
from fastcrop.ops.ss2d import ss2d

PROJECTIONS = "x_proj_weight", "dt_projs_weight"
REQUIRED = "dt_projs_bias", "A_logs", "Ds", "in_proj", "act", "out_proj"
OPTIONAL = "conv2d", "in_rank", "out_norm", "out_rank", "out_act", "dropout"


class Form(NamedTuple):
    """How copies of the layer differ, apart from their submodules."""

    channel_first: bool  # the input, the output and the two projections
    norm_channel_first: bool
    gate: Literal["act", "silu", "linear"] | None
    contiguous: bool = False  # the output is, so callers may view it
    layer_norm: bool = False  # `out_norm`, whatever its class, is a plain LayerNorm of the channels


class Makeup(NamedTuple):
    """What the layer was made of when its form was found."""

    submodules: dict[str, type]
    parameters: frozenset[str]
    settings: dict[str, Any]
    activation_hooks: int


class Fused(nn.Module):
    """Comes before the layer's own class, which `fuse` swaps for a subclass of both.

    The layer keeps its identity, hooks and attributes. Unlike a bound method stored on the
    instance, a class's `forward` also follows DataParallel's replicas.
    """

    fused_form: Form | None  # None while `patch` tries the layer again
    _makeup: Makeup
    _unfused_class: type[nn.Module]

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        # Nothing was shown about a call with more arguments, and a project's FLOP count traces its own code.
        if self.fused_form and not (args or kwargs or torch.jit.is_tracing()):
            if not (change := later_change(self)):
                return self._fused_forward(x, self.fused_form)
            if not torch.compiler.is_compiling():
                _announce_once(f"went back to a patched layer's own forward, since {change}")
        unfused = getattr(self, "_unfused_forward", None) or super().forward
        return unfused(x, *args, **kwargs)

    def _fused_forward(self, x: Tensor, form: Form) -> Tensor:
        x, z = self._through("in_proj", x), None
        if form.gate:
            x, z = x.chunk(2, dim=1 if form.channel_first else -1)
        x = _to_last(self._through("in_rank", self._convolve(x if form.channel_first else _to_first(x))))
        core, layer = _core_parameters(self), getattr(self, "out_norm", None)
        if form.layer_norm and layer is not None and is_plain(layer, type(layer)):
            gate = None
            if z is not None and self._gate_follows_norm(form):
                gate, z = _to_last(z) if form.channel_first else z, None
            y = scan_and_norm(x, core, layer, gate, silu=form.gate != "linear")
        else:
            y = self._normalise(ss2d(x, *core), x.dtype, form.norm_channel_first)
        y = self._through("out_rank", y)
        y = self._through("out_act", _to_first(y) if form.channel_first else y)
        if z is not None:
            y = y * (
                self._through("act", z) if form.gate == "act" else F.silu(z) if form.gate == "silu" else z
            )
        y = self._through("dropout", self._through("out_proj", y))
        return y.contiguous() if form.contiguous else y

    def _through(self, name: str, x: Tensor) -> Tensor:
        submodule = getattr(self, name, None)
        return x if submodule is None else submodule(x)

    def _convolve(self, x: Tensor) -> Tensor:
        if not is_plain_depthwise(conv := getattr(self, "conv2d", None)):
            return self._through("act", self._through("conv2d", x))
        silu = is_plain(self.act, nn.SiLU)
        y = _to_first(depthwise_conv2d(_to_last(x), conv.weight, conv.bias, silu=silu))
        return y if silu else self._through("act", y)

    def _gate_follows_norm(self, form: Form) -> bool:
        between = (getattr(self, name, None) for name in ("out_rank", "out_act"))
        is_direct = all(part is None or is_plain(part, nn.Identity) for part in between)
        return is_direct and (form.gate != "act" or is_plain(self.act, nn.SiLU))

    def _normalise(self, y: Tensor, dtype: torch.dtype, channel_first: bool) -> Tensor:
        layer, y = getattr(self, "out_norm", None), _to_first(y) if channel_first else y
        is_wider = y.dtype != dtype and isinstance(layer, nn.Module)
        y = normalise_in_float32(cast(nn.Module, layer), y) if is_wider else self._through("out_norm", y)
        return (_to_last(y) if channel_first else y).to(dtype)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        """The subclass has no importable name, so a copy makes it again."""
        return _blank, (self._unfused_class,), self.__getstate__()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "_makeup" not in state:  # pickled by fastcrop 0.2
            self._makeup = _makeup_of(self)


_announce_once = cache(announce)


def fuse(layer: nn.Module, form: Form) -> None:
    attributes = vars(layer)
    if "forward" in attributes:  # VMamba picks its forward in the constructor
        attributes["_unfused_forward"] = attributes.pop("forward")
    attributes.update(fused_form=form, _makeup=_makeup_of(layer))
    if not isinstance(layer, Fused):
        layer.__class__ = _fused_class(cast(Any, type(layer)))


def later_change(layer: Fused) -> str | None:
    """A change since `fuse` that the fused form might not follow, if there is one."""
    submodules, parameters, settings, activation_hooks = layer._makeup
    for name, submodule in layer._modules.items():
        # Every form calls the outer projections, so adapters may wrap those.
        if type(submodule) is not submodules.get(name) and name not in ("in_proj", "out_proj"):
            return f"its {name} has changed"
    for name in layer._parameters:
        if name.removesuffix("_orig") not in parameters:  # pruning adds the suffix, and sets the attribute
            return f"it has a new parameter, {name}"
    for name, value in settings.items():
        if (now := getattr(layer, name, None)) is not value and (isinstance(now, Tensor) or now != value):
            return f"its {name} has changed"
    if _hooks(layer.act) > activation_hooks:  # a trial cannot tell a gate's `act` from a plain SiLU
        return "its act has a new hook"
    return bypassed_behaviour(layer)


def bypassed_behaviour(layer: nn.Module) -> str | None:
    """The core reads the inner projections' weights, and so would miss whatever else they do."""
    for name in projection_names(layer):
        part = getattr(layer, name)
        if isinstance(part, nn.Module) and (_hooks(part) or getattr(part, "bias", None) is not None):
            return f"its {name} has a hook or a bias"
    return None


def _hooks(part: object) -> int:
    """A rebound `forward` counts as one."""
    if not isinstance(part, nn.Module):
        return 0
    kinds = part._forward_pre_hooks, part._forward_hooks, part._backward_pre_hooks, part._backward_hooks
    return sum(len(hooks) for hooks in kinds) + ("forward" in part.__dict__)


def _makeup_of(layer: nn.Module) -> Makeup:
    settings = {
        name: value
        for name, value in vars(layer).items()
        if (value is None or isinstance(value, (int, float, str)) or callable(value))
        and not name.startswith("_")
        and name not in ("training", "fused_form")
    }
    submodules = {name: type(submodule) for name, submodule in layer._modules.items()}
    parameters = frozenset(name.removesuffix("_orig") for name in layer._parameters)
    return Makeup(submodules, parameters, settings, _hooks(layer.act))


def projection_names(layer: nn.Module) -> tuple[str, str]:
    """VMamba's single-file model keeps the two projections in grouped linear layers."""
    return ("x_proj", "dt_projs") if hasattr(getattr(layer, "dt_projs", None), "weight") else PROJECTIONS


def _core_parameters(layer: Any) -> tuple[Tensor, ...]:
    parts = (getattr(layer, name) for name in projection_names(layer))
    x_proj, dt_projs = (p if isinstance(p, Tensor) else p.weight.unflatten(0, (4, -1)) for p in parts)
    return x_proj, dt_projs, layer.dt_projs_bias, layer.A_logs, layer.Ds


@cache
def _fused_class(unfused: Any) -> type[Fused]:
    return type(f"Fused{unfused.__name__}", (Fused, unfused), {"_unfused_class": unfused})


def _blank(unfused: Any) -> Fused:
    return object.__new__(_fused_class(unfused))


def _to_first(x: Tensor) -> Tensor:
    return x.permute(0, 3, 1, 2)


def _to_last(x: Tensor) -> Tensor:
    return x.permute(0, 2, 3, 1)
