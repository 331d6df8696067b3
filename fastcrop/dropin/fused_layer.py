"""Another project's SS2D layer, running its own submodules around the fused core."""

from functools import cache
from typing import Any, Literal, NamedTuple, cast

import torch.nn.functional as F
from torch import Tensor, nn

from fastcrop.nn.ss2d import normalise_in_float32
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


class Fused(nn.Module):
    """Comes before the layer's own class, which `fuse` swaps for a subclass of both.

    The layer keeps its identity, hooks and attributes. Unlike a bound method stored on the
    instance, a class's `forward` also follows DataParallel's replicas.
    """

    fused_form: Form
    _unfused_class: type[nn.Module]

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if args or kwargs:  # nothing was shown about such a call
            unfused = getattr(self, "_unfused_forward", None) or super().forward
            return unfused(x, *args, **kwargs)
        form = self.fused_form
        x = self._through("in_proj", x)
        if form.gate:
            x, z = x.chunk(2, dim=1 if form.channel_first else -1)
        x = x if form.channel_first else _to_first(x)
        x = self._through("in_rank", self._through("act", self._through("conv2d", x)))
        y = ss2d(_to_last(x), *_core_parameters(self))
        y = self._normalise(_to_first(y) if form.norm_channel_first else y, x).to(x.dtype)
        y = self._through("out_rank", _to_last(y) if form.norm_channel_first else y)
        y = self._through("out_act", _to_first(y) if form.channel_first else y)
        if form.gate:
            y = y * (
                self._through("act", z) if form.gate == "act" else F.silu(z) if form.gate == "silu" else z
            )
        y = self._through("dropout", self._through("out_proj", y))
        return y.contiguous() if form.contiguous else y

    def _through(self, name: str, x: Tensor) -> Tensor:
        submodule = getattr(self, name, None)
        return x if submodule is None else submodule(x)

    def _normalise(self, y: Tensor, x: Tensor) -> Tensor:
        norm = getattr(self, "out_norm", None)
        if y.dtype == x.dtype or not isinstance(norm, nn.Module):
            return self._through("out_norm", y)
        if getattr(self, "_is_replica", False):  # a replica lists no parameters to widen
            y = y.to(_core_parameters(self)[0].dtype)
        return normalise_in_float32(norm, y)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        """The subclass has no importable name, so a copy makes it again."""
        return _blank, (self._unfused_class,), self.__getstate__()


def fuse(layer: nn.Module, form: Form) -> None:
    attributes = vars(layer)
    if "forward" in attributes:  # VMamba picks its forward in the constructor
        attributes["_unfused_forward"] = attributes.pop("forward")
    attributes["fused_form"] = form
    if not isinstance(layer, Fused):
        layer.__class__ = _fused_class(cast(Any, type(layer)))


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
