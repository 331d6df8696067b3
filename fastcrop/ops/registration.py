"""Registering a function as a PyTorch operator."""

import sys
from collections.abc import Callable
from functools import cache
from typing import Any

import torch


def register_operator(
    name: str,
    function: Callable[..., Any],
    fake: Callable[..., Any],
    save: Callable[..., None] | None = None,
    differentiate: Callable[..., Any] | None = None,
) -> Callable[..., Any]:
    """What `torch.library.custom_op` does, without the second that it spends importing Dynamo."""
    untraced = cache(lambda: torch.compiler.disable(function))

    def kernel(*args: Any) -> Any:
        return (untraced() if "torch._dynamo" in sys.modules else function)(*args)

    def refuse(*_: Any) -> None:
        raise RuntimeError(f"fastcrop::{name} has no derivative; fastcrop.reference has higher ones")

    qualified = f"fastcrop::{name}"
    schema = torch.library.infer_schema(function, mutates_args=())
    torch.library.define(qualified, schema, tags=[torch.Tag.pt2_compliant_tag])
    torch.library.impl(qualified, "CompositeExplicitAutograd", kernel)
    torch.library.register_fake(qualified, fake)
    torch.library.register_autograd(qualified, differentiate or refuse, setup_context=save)
    return getattr(torch.ops.fastcrop, name).default
