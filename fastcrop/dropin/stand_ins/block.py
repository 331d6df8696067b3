"""The residual block of mamba_ssm 1.x."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from fastcrop.dropin.stand_ins.layer_norm import RMSNorm, layer_norm_fn
from fastcrop.nn.mamba import InferenceParams


class Block(nn.Module):
    """Adds the residual, normalises and mixes. Returns the mixer's output and the sum, for the next block."""

    def __init__(
        self,
        dim: int,
        mixer_cls: Callable[[int], Any],
        norm_cls: Callable[[int], Any] = nn.LayerNorm,
        fused_add_norm: bool = False,
        residual_in_fp32: bool = False,
    ) -> None:
        super().__init__()
        self.fused_add_norm, self.residual_in_fp32 = fused_add_norm, residual_in_fp32
        self.mixer, self.norm = mixer_cls(dim), norm_cls(dim)
        if fused_add_norm and not isinstance(self.norm, (nn.LayerNorm, RMSNorm)):
            raise TypeError(f"fused_add_norm needs LayerNorm or RMSNorm, got {type(self.norm).__name__}")

    def forward(
        self,
        hidden_states: Tensor,
        residual: Tensor | None = None,
        inference_params: InferenceParams | None = None,
    ) -> tuple[Tensor, Tensor]:
        norm = self.norm
        if self.fused_add_norm:
            x, total = layer_norm_fn(
                hidden_states,
                norm.weight,
                norm.bias,
                residual,
                eps=norm.eps,
                prenorm=True,
                residual_in_fp32=self.residual_in_fp32,
                is_rms_norm=isinstance(norm, RMSNorm),
            )
        else:
            total = hidden_states if residual is None else hidden_states + residual
            x = norm(total.to(norm.weight.dtype))
            total = total.float() if self.residual_in_fp32 else total
        return self.mixer(x, inference_params=inference_params), total

    def allocate_inference_cache(self, *args: Any, **kwargs: Any) -> Any:
        return self.mixer.allocate_inference_cache(*args, **kwargs)
