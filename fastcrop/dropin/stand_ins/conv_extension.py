"""`causal_conv1d_cuda`. Each release changed its arguments, and their number tells the forms apart."""

from typing import Any

import torch
from torch import Tensor

from fastcrop.dropin.stand_ins import convolution
from fastcrop.dropin.stand_ins.scan_extensions import check_shape
from fastcrop.ops.autocast import without_autocast
from fastcrop.ops.convolution import causal_conv1d_backward

# The arguments after x, weight and bias, oldest form first. The last form returns nothing.
FORWARD_FORMS = (
    "silu",
    "seq_idx silu",
    "seq_idx initial_states final_states_out silu",
    "seq_idx initial_states out final_states_out silu",
)
BACKWARD_FORMS = (
    "dout dx silu",
    "dout seq_idx dx silu",
    "dout seq_idx initial_states dfinal_states dx return_dinitial_states silu",
    "dout seq_idx initial_states dfinal_states dx dweight dbias dinitial_states silu",
)
# Those after x, conv_state, weight and bias.
_UPDATE_FORMS = (
    "silu",
    "silu cache_seqlens",
    "silu cache_seqlens conv_state_indices",
    "out silu cache_seqlens conv_state_indices",
)


@torch.no_grad()
def causal_conv1d_fwd(x: Tensor, weight: Tensor, bias: Tensor | None, *rest: Any) -> Tensor:
    given = _by_name(FORWARD_FORMS, rest, 3)
    final_states = given.get("final_states_out")
    result = _convolve(x, weight, bias, given.get("initial_states"), given, final_states is not None)
    if final_states is not None:
        _deliver("final_states_out", result[1], given)
    return _deliver("out", result if final_states is None else result[0], given)


@torch.no_grad()
def causal_conv1d_bwd(x: Tensor, weight: Tensor, bias: Tensor | None, *rest: Any) -> list[Tensor | None]:
    """The gradients of x, the weight and the bias; and of the initial states, in the forms that have them."""
    given = _by_name(BACKWARD_FORMS, rest, 3)
    if all(given.get(name) is None for name in ("seq_idx", "initial_states", "dfinal_states")):
        with without_autocast(x.device):
            grads = [*causal_conv1d_backward(given["dout"], x, weight, bias, silu=bool(given["silu"])), None]
    else:
        grads = _by_autograd([x, weight, bias, given.get("initial_states")], given)
    names = ["dx", "dweight", "dbias", "dinitial_states"][: 4 if "initial_states" in given else 3]
    return [
        None if grad is None else _deliver(name, grad, given)
        for name, grad in zip(names, grads, strict=False)
    ]


@torch.no_grad()
def causal_conv1d_update(
    x: Tensor, conv_state: Tensor, weight: Tensor, bias: Tensor | None, *rest: Any
) -> Tensor:
    given = _by_name(_UPDATE_FORMS, rest, 4)
    positions = given.get("cache_seqlens"), given.get("conv_state_indices")
    y = convolution.causal_conv1d_update(x, conv_state, weight, bias, _activation(given), *positions)
    return _deliver("out", y, given)


def _by_name(forms: tuple[str, ...], arguments: tuple[Any, ...], leading: int) -> dict[str, Any]:
    for form in forms:
        if len(names := form.split()) == len(arguments):
            return dict(zip(names, arguments, strict=True))
    counts = ", ".join(str(leading + len(form.split())) for form in forms)
    raise TypeError(f"the number of arguments must be one of {counts}, got {leading + len(arguments)}")


def _activation(given: dict[str, Any]) -> str | None:
    return "silu" if given["silu"] else None


def _convolve(
    x: Any, weight: Any, bias: Any, initial_states: Any, given: dict[str, Any], final_states: bool
) -> Any:
    return convolution.causal_conv1d_fn(
        x, weight, bias, given.get("seq_idx"), initial_states, final_states, None, _activation(given)
    )


def _by_autograd(inputs: list[Tensor | None], given: dict[str, Any]) -> list[Tensor | None]:
    """The rare forms convolve a second time."""
    x, weight, bias, states = leaves = [None if t is None else t.detach().requires_grad_() for t in inputs]
    d_final = given.get("dfinal_states")
    with torch.enable_grad():
        outputs = _convolve(x, weight, bias, states, given, d_final is not None)
    weights = given["dout"] if d_final is None else (given["dout"], d_final)
    grads = iter(torch.autograd.grad(outputs, [leaf for leaf in leaves if leaf is not None], weights))
    return [None if leaf is None else next(grads) for leaf in leaves]


def _deliver(name: str, result: Tensor, given: dict[str, Any]) -> Tensor:
    """Callers may pass a tensor to fill, often a slice of a larger one."""
    if (target := given.get(name)) is None:
        return result
    check_shape(name, target, result.shape)
    return target.copy_(result)
