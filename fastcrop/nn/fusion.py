"""Running neighbouring modules as one fused operator, wherever nothing could tell the difference.

Each function takes the modules themselves, and looks at them on every call. One that has a hook, or was
wrapped, parametrised or replaced, is called as usual, so adapters, pruning and observers keep working.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeGuard, TypeVar

import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.nn.modules import module as every_module

from fastcrop.nn.channels_last import Conv2d, Linear
from fastcrop.ops.autocast import without_autocast
from fastcrop.ops.convolution import depthwise_conv2d
from fastcrop.ops.gelu import bias_gelu, has_gelu_kernel
from fastcrop.ops.linear import linear
from fastcrop.ops.norm import add_branch, add_norm, norm
from fastcrop.ops.plain_form import takes_plain_form
from fastcrop.ops.ss2d import backends, ss2d, ss2d_planes

Kind = TypeVar("Kind", bound=nn.Module)
Layer = Callable[[Tensor], Tensor]

_LEAST_MLP_INPUT = 2**16  # numbers; below it the fused GELU saves less than its call costs


def is_plain(module: object, *kinds: type[Kind]) -> TypeGuard[Kind]:
    """Whether calling `module` would run the `forward` of one of these classes, and nothing else."""
    if type(module) not in kinds:
        return False
    assert isinstance(module, nn.Module)
    return not (
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or every_module._global_forward_hooks
        or every_module._global_forward_pre_hooks
        or every_module._global_backward_hooks
        or every_module._global_backward_pre_hooks
        or module._compiled_call_impl is not None
        or "forward" in module.__dict__
    )


def is_plain_norm(module: object) -> TypeGuard[nn.LayerNorm]:
    return is_plain(module, nn.LayerNorm) and len(module.normalized_shape) == 1


def is_plain_depthwise(module: object, kind: type[nn.Conv2d] = nn.Conv2d) -> TypeGuard[nn.Conv2d]:
    """Whether `depthwise_conv2d` computes it, layout aside."""
    return (
        is_plain(module, kind)
        and module.groups == module.in_channels == module.out_channels
        and (module.kernel_size, module.padding_mode) == ((3, 3), "zeros")
        and module.stride == module.padding == module.dilation == (1, 1)
    )


def convolve_and_activate(conv: Layer, act: Layer, x: Tensor, backend: str | None = None) -> Tensor:
    """act(conv(x)), for modules that take channels-last maps."""
    if not is_plain_depthwise(conv, Conv2d):
        return act(conv(x))
    silu = is_plain(act, nn.SiLU)
    y = depthwise_conv2d(x, conv.weight, conv.bias, silu=silu, backend=backend)
    return y if silu else act(y)


def normalise(
    layer: Layer, x: Tensor, dtype: torch.dtype | None = None, backend: str | None = None
) -> Tensor:
    """layer(x). A LayerNorm writes `dtype`: by default autocast's, as the next product wants, or else x's."""
    if is_plain_norm(layer):
        return norm(x, layer.weight, layer.bias, eps=layer.eps, dtype=dtype, backend=backend)
    if isinstance(layer, nn.LayerNorm) and x.dtype == torch.float32:
        weight = layer.weight
        if weight is not None and weight.dtype != torch.float32:
            return normalise_in_float32(layer, x)  # a CPU's autocast would not widen 16-bit weights
    return layer(x)


def scan_and_norm(
    x: Tensor, core: Sequence[Tensor], layer: Any, gate: Tensor | None, silu: bool, backend: str | None = None
) -> Tensor:
    """`ss2d` with the parameters `core`, a LayerNorm with `layer`'s weight, bias and eps, and the gate."""
    merge = _leaves_planes(x, backend)
    y = (ss2d_planes if merge else ss2d)(x, *core, backend=backend)
    options = {"gate": gate, "silu": silu, "merge": merge, "eps": layer.eps, "dtype": x.dtype}
    return norm(y, layer.weight, layer.bias, **options, backend=backend)


def _leaves_planes(x: Tensor, backend: str | None) -> bool:
    """Triton's kernels write a plane for each direction. A traced graph cannot know their number."""
    is_traced = type(x) is not Tensor or takes_plain_form(x, backend)
    return not is_traced and backends.candidates(x.device, x.dtype, backend)[0] == "triton"


class Stream(NamedTuple):
    """A residual stream whose latest branch is yet to be added, which the next norm does as it reads."""

    x: Tensor
    branch: Tensor | None = None
    scale: Tensor | None = None  # of each sample's branch

    def total(self, dtype: torch.dtype, backend: str | None = None) -> Tensor:
        return self.x if self.branch is None else add_branch(self.branch, self.x, self.scale, dtype, backend)

    def normalised(
        self, layer: Layer, dtype: torch.dtype, backend: str | None = None
    ) -> tuple[Tensor, Tensor]:
        """layer(total), and the total in `dtype`."""
        if self.branch is None or not is_plain_norm(layer):
            total = self.total(dtype, backend)
            return normalise(layer, total, None, backend), total
        tensors = self.branch, self.x, layer.weight, layer.bias
        return add_norm(*tensors, scale=self.scale, eps=layer.eps, residual_dtype=dtype, backend=backend)


def run_mlp(mlp: Layer, x: Tensor, backend: str | None = None) -> Tensor:
    """mlp(x), where that may be a sequence of a linear layer, GELU and one more layer."""
    if has_gelu_kernel(x, backend, _LEAST_MLP_INPUT) and is_plain(mlp, nn.Sequential) and len(mlp) == 3:
        first, act, last = mlp
        is_gelu = is_plain(act, nn.GELU) and act.approximate == "none"
        if is_gelu and is_plain(first, Linear, nn.Linear) and first.bias is not None:
            return last(bias_gelu(linear(x, first.weight), first.bias, backend=backend))
    return mlp(x)


def normalise_in_float32(layer: nn.Module, y: Tensor) -> Tensor:
    """With the norm's weights widened to meet y, such as a float16 map's sum, which can pass 65,504."""
    weights = {
        f"{prefix}.{name}".lstrip("."): weight.float()
        for prefix, module in layer.named_modules()
        for name, weight in _own_weights(module).items()
        if weight is not None
    }
    with without_autocast(y.device):
        return functional_call(layer, weights, (y,), tie_weights=False)


def _own_weights(module: nn.Module) -> dict[str, Any]:
    """A DataParallel replica lists no parameters, and keeps its copies of them as attributes."""
    return module.__dict__.get("_former_parameters", module._parameters)
