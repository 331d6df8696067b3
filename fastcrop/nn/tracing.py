"""Looking like another project's autograd function to `torch.jit.trace`.

fvcore and mmengine count FLOPs on a trace, where each such function is one node. Projects key their
formulas on those nodes' names, so a replacement must show the same node with the same inputs.
"""

import inspect
from collections.abc import Callable
from functools import wraps
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor

P = ParamSpec("P")
R = TypeVar("R")


def traced_as(name: str) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """In a trace the function is the node `prim::PythonOp.<name>`. Otherwise it is called as it is."""

    def decorate(function: Callable[P, R]) -> Callable[P, R]:
        node: Any = type(name, (_Node,), {"__module__": function.__module__})

        @wraps(function)
        def traceable(*args: P.args, **kwargs: P.kwargs) -> R:
            if not torch.jit.is_tracing():
                return function(*args, **kwargs)
            return node.apply(function, *_by_position(function, args, kwargs))

        return traceable

    return decorate


def _by_position(
    function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[Any, ...]:
    bound = inspect.signature(function).bind(*args, **kwargs)
    bound.apply_defaults()
    return bound.args


class _Node(torch.autograd.Function):
    """Keeps the function's own autograd graph inside itself."""

    @staticmethod
    def forward(ctx: Any, function: Callable[..., Any], *arguments: Any) -> Any:
        ctx.leaves = [
            value.detach().requires_grad_() if needed else value
            for value, needed in zip(arguments, ctx.needs_input_grad[1:], strict=True)
        ]
        with torch.enable_grad():
            result = function(*ctx.leaves)
        ctx.outputs = result if isinstance(result, tuple) else (result,)
        detached = tuple(None if output is None else output.detach() for output in ctx.outputs)
        return detached if isinstance(result, tuple) else detached[0]

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        needed = ctx.needs_input_grad[1:]
        pairs = [
            (y, dy) for y, dy in zip(ctx.outputs, grads, strict=True) if y is not None and y.requires_grad
        ]
        outputs, weights = zip(*pairs, strict=True)
        leaves = [leaf for leaf, is_needed in zip(ctx.leaves, needed, strict=True) if is_needed]
        found = iter(torch.autograd.grad(outputs, leaves, weights, retain_graph=True, allow_unused=True))
        return None, *(next(found) if is_needed else None for is_needed in needed)
