"""Registering a function as a PyTorch operator.

`torch.library.custom_op` would import Dynamo, which takes a second; give zeros in forward mode; fail under
`torch.func.grad`; and spend more time in the dispatcher than a small kernel takes to run.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NoReturn

import torch
from torch import _C, Tensor
from torch._functorch.utils import enable_single_level_autograd_function
from torch.autograd import Function, forward_ad, profiler
from torch.autograd.function import _SingleLevelFunction
from torch.utils._pytree import tree_map, tree_map_only

from fastcrop.ops.checks import tensors_in

_frames: Any = _C._dynamo.eval_frame
_library = torch.library.Library("fastcrop", "FRAGMENT")

dispatch_listeners: list[Callable[[], None]] = []  # called whenever the dispatcher runs a kernel or a fake


def register_operator(
    name: str,
    function: Callable[..., Any],
    fake: Callable[..., Any],
    save: Callable[..., None] | None = None,
    differentiate: Callable[..., Any] | None = None,
    *,
    check: Callable[..., None] | None = None,
) -> Callable[..., Any]:
    """Define `torch.ops.fastcrop.<name>`, and return a function that does the same at less cost.

    Args:
        function: its annotations are the schema. It takes arguments by position and returns new tensors.
        fake: returns outputs of the same shapes, dtypes and strides.
        save, differentiate: as `setup_context` and `backward` of a `torch.autograd.Function`, so such an
            operator takes no lists. Without them, differentiating raises; forward mode always does.
        check: raises for bad arguments that can only come through `torch.ops`, such as a backward
            operator's.
    """
    qualified = f"fastcrop::{name}"

    def kernel(*args: Any) -> Any:
        if check:
            check(*args)
        return function(*args)

    schema = torch.library.infer_schema(function, mutates_args=())
    _library.define(name + schema, tags=[torch.Tag.pt2_compliant_tag])
    operator = getattr(torch.ops.fastcrop, name).default
    _library.impl(name, partial(_announced, kernel), "CompositeExplicitAutograd")
    _library.impl(name, _autograd_kernel(operator, save, differentiate), "Autograd")
    # PyTorch's own fallback overlooks lists of optional tensors.
    _library.impl(name, lambda *args: operator(*tree_map_only(Tensor, Tensor.resolve_neg, args)), "Negative")
    torch.library.register_fake(qualified, partial(_announced, fake), lib=_library)
    torch.library.register_vmap(qualified, partial(_one_at_a_time, operator), lib=_library)
    record = _node(qualified, Function, function, save, differentiate) if differentiate else operator

    def call(*args: Any) -> Any:
        if torch.compiler.is_dynamo_compiling() or _is_observed(args) or not _are_plain(args):
            return operator(*args)
        if _C.is_grad_enabled() and _C._any_requires_grad(*args):
            return record(*args)
        return function(*args)

    return call


def _untraced(function: Callable[..., Any]) -> Callable[..., Any]:
    """`torch.compiler.disable`, without its import of Dynamo or its cost on each call."""
    skip = _frames._FrameAction.SKIP
    _frames.set_code_exec_strategy(function.__code__, _frames._FrameExecStrategy(skip, skip))
    return function


@_untraced
def _announced(implementation: Callable[..., Any], *args: Any) -> Any:
    for listener in dispatch_listeners:
        listener()
    return implementation(*args)


def _is_observed(args: Sequence[Any]) -> bool:
    """Whether a mode, transform, tracer or profiler must see the call. Dispatch modes show on the tensors."""
    return (
        _C._has_torch_function(args)
        or _C._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
        or _C._is_tracing()
        or profiler._is_profiler_enabled
        or _frames.get_eval_frame_callback() is not None
    )


def _are_plain(args: Sequence[Any]) -> bool:
    """Whether each tensor's memory simply holds its values, and no dispatch mode is active."""
    for arg in args:
        if isinstance(arg, Tensor):
            if _C._dispatch_isTensorSubclassLike(arg) or arg.is_neg() or arg._is_zerotensor():
                return False
        elif type(arg) is list and not _are_plain(arg):
            return False
    return True


def _node(
    name: str,
    base: type,
    function: Callable[..., Any],
    save: Callable[..., None] | None,
    differentiate: Callable[..., Any] | None,
) -> Callable[..., Any]:
    """`function` as a node of autograd's graph."""

    def forward(ctx: Any, *args: Any) -> Any:
        output = function(*args)
        if save:
            save(ctx, args, output)
        return output

    def refuse(kind: str, *_: Any) -> NoReturn:
        raise NotImplementedError(f"{name} has no {kind}. The functions in fastcrop.reference have them.")

    methods: dict[str, Callable[..., Any]] = {
        "forward": forward,
        "backward": differentiate or partial(refuse, "derivative, so fastcrop has no second derivatives"),
        "jvp": partial(refuse, "forward-mode derivatives"),
    }
    node: Any = type(name, (base,), {key: staticmethod(method) for key, method in methods.items()})
    return node.apply


def _autograd_kernel(
    operator: Any, save: Callable[..., None] | None, differentiate: Callable[..., Any] | None
) -> Callable[..., Any]:
    """Under `torch.func` this runs once for each level of differentiation, outermost last."""

    def below(args: Sequence[Any], grad: bool = True) -> Any:
        with _C._AutoDispatchBelowAutograd():
            if not _C._are_functorch_transforms_active():
                return operator(*args)
            # A node turns both modes off, which would hide the call from the outer levels.
            with torch.set_grad_enabled(grad), forward_ad._set_fwd_grad_enabled(True):
                return operator(*args)

    def nodes(*parts: Any) -> Callable[..., Any]:
        ordinary, one_level = (_node(operator.name(), b, *parts) for b in (Function, _SingleLevelFunction))

        def apply(*args: Any) -> Any:
            if not _C._are_functorch_transforms_active():
                return ordinary(*args)
            with enable_single_level_autograd_function():
                return one_level(*args)

        return apply

    def as_tuple(run: Callable[[], Any], *_: Tensor) -> Any:
        return tuple(output) if isinstance(output := run(), list) else output

    differentiable = nodes(lambda *args: below(args), save, differentiate)
    refusing = nodes(as_tuple, None, None)

    @_untraced
    def kernel(*args: Any) -> Any:
        grad = _C.is_grad_enabled()
        needs_grad = grad and _C._any_requires_grad(*args)
        if needs_grad and differentiate:
            return differentiable(*args)
        if needs_grad or _C._is_fwd_grad_enabled():
            return refusing(partial(below, args, grad), *tensors_in(args))
        return below(args, grad)

    return kernel


def _one_at_a_time(operator: Any, info: Any, dims: tuple[Any, ...], *args: Any) -> tuple[Any, int]:
    """The rule for `vmap`. A parameter's gradient is a sum over the batch, so samples cannot be merged."""
    if info.batch_size == 0:
        raise NotImplementedError(f"{operator.name()} cannot be mapped over a dimension of size 0")

    def sample(index: int) -> Any:
        return tree_map(lambda arg, dim: arg if dim is None else arg.select(dim, index), args, dims)

    outputs = [operator(*sample(index)) for index in range(info.batch_size)]
    return tree_map(lambda *parts: torch.stack(parts), *outputs), 0
