"""mamba_ssm's helpers for language models. Vision models import them, but do not call them."""

from typing import Any, NoReturn


def refuse(*_: Any, **__: Any) -> NoReturn:
    raise NotImplementedError(
        "fastcrop does not generate text or load language models. mamba_ssm's own Python does, and runs on "
        "fastcrop: install it, with a version of transformers that it can import (see docs/dropin.md)"
    )


class GenerationMixin:
    generate = refuse
